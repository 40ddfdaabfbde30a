"""The list, the reasons, the tree, the graph and the chart."""

from playwright.sync_api import expect

from sojourn_server.testing import Call, Reply
from tests.access.support import secret_of
from tests.web.browser.support import SHOP, follow, press, replies, sign_in, standing

OVERFLOWS = """[document.documentElement, ...document.querySelectorAll("main, .pane")]
    .some((each) => each.scrollWidth > each.clientWidth)"""


def test_the_list_puts_attention_first_and_can_be_searched(serve, page):
    site = serve([Call("refund", {"order": 1, "amount": 2}), "Boots.", "Socks."], **SHOP)
    for name in "held", "feet", "toes":
        site.client.session(name, agent="default", owner=f"u-{name}").call("Hi.")
    site.open()
    rows = page.locator(".row strong")
    expect(rows).to_have_text(["held", "toes", "feet"])
    page.get_by_label("Show").select_option("Finished")
    expect(rows).to_have_text(["toes", "feet"])
    page.get_by_role("searchbox").fill("boots")
    page.keyboard.press("Enter")
    expect(rows).to_have_text(["feet"])
    page.reload()
    rows.click()
    expect(page.get_by_role("heading", name="Turn 1")).to_be_visible()
    follow(page, "owner u-feet")
    expect(rows).to_have_text(["feet"])
    site.open("sessions/nothing")
    expect(page.get_by_role("alert")).to_contain_text("There is no session")


def test_a_session_says_why_it_is_not_moving_and_offers_the_remedy(serve, page):
    site = serve([Reply(status=401, error="Bad key."), "Hello.", "Again."])
    (session := site.client.session("s", agent="default")).cast("Hi.")
    site.open("sessions/s")
    expect(standing(page)).to_contain_text("Bad key.")
    press(standing(page), "Retry")
    expect(standing(page)).to_have_text("It waits for the next message.")
    session.pause()
    session.cast("More.")
    expect(standing(page)).to_contain_text("1 turn queued.")
    press(standing(page), "Resume")
    expect(replies(page)).to_have_text(["Hello.", "Again."])


def test_children_and_loops_are_a_tree_and_a_childs_wait_is_listed_once(serve, page):
    def script(request):
        if request.results or request.text.endswith("Tick."):
            return "Done."
        if "clerk" in request.tools:
            return Call("clerk", {"task": "Refund it."})
        return Call("refund", {"order": 1, "amount": 2})

    clerk = {"description": "Refunds.", "tools": ["refund"]}
    agents = {"default": {"subagents": ["clerk"]}, "clerk": clerk}
    site = serve(script, agents=agents, tools=SHOP["tools"])
    (session := site.client.session("s", agent="default")).call("Go.")
    site.open("inbox")
    expect(page.locator(".wait")).to_have_count(1)
    press(page, "Approve")
    session.wait(1)
    session.start_loop("Tick.", every="1h", unlimited=True)
    site.open("sessions/s/tree")
    tree = page.get_by_role("list", name="Tree")
    expect(tree).to_contain_text("1 iteration")
    press(tree, "Run now")
    expect(tree).to_contain_text("2 iterations")
    follow(tree, "clerk")
    expect(page.get_by_role("link", name="child of s")).to_be_visible()


def test_a_workflow_is_a_live_graph_and_every_screen_fits_a_phone(serve, page):
    steps = {
        "draft": {"participant": "default", "task": "Write.", "checks": ["editor"]},
        "title": {"participant": "default", "task": "Name it.", "inputs": {"text": "steps.draft"}},
    }
    site = serve(
        lambda request: Reply("Words" * 50, usage=(1000, 100)),
        checks={"editor": {"approval": "Publish?"}},
        workflows={"post": {"steps": steps}},
        prices={"scripted": {"input": 2, "output": 10}},
    )
    page.set_viewport_size({"width": 360, "height": 720})
    workflow = site.client.start_workflow("post", {})
    site.open(f"sessions/{workflow.id}")
    statuses = page.get_by_role("navigation", name="Steps").locator(".status")
    expect(statuses).to_have_text(["Held", "Pending"])
    (wait,) = workflow.info().waits
    site.client.session(workflow.id).approve(wait)
    expect(statuses).to_have_text(["Completed", "Completed"])
    landmarks = {
        f"sessions/{workflow.id}/workflow?step=draft": "Attempt 1",
        f"sessions/{workflow.id}/transcript": "title: completed",
        f"sessions/{workflow.id}/tree": "WordsWords",
        f"sessions/{workflow.id}/events": "turn_finished",
        f"sessions/{workflow.id}/turn/3": "draft, check editor",
        "sessions": "workflow post",
        "usage?measure=cost": "$0.0060",
    }
    for route, text in landmarks.items():
        site.open(route)
        expect(page.get_by_text(text).first).to_be_visible()
        assert not page.evaluate(OVERFLOWS), route


def test_a_reviewer_on_a_phone_sees_every_tab_and_is_led_to_the_inbox(serve, page):
    scopes = {"all": ["chat"], "reviewer": ["review"]}
    site = serve([Call("refund", {"order": 1, "amount": 2})], scopes, **SHOP)
    site.client.session("s", agent="default").call("Go.")
    page.set_viewport_size({"width": 360, "height": 720})
    site.open()
    sign_in(page, secret_of("reviewer"))
    follow(page, "See what waits for you")
    expect(page.locator(".wait")).to_have_count(1)
    tabs = page.get_by_role("navigation", name="Main")
    assert tabs.evaluate("tabs => tabs.scrollWidth <= tabs.clientWidth")
