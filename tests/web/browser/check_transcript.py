"""Talking to a session, through restarts and lost answers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from sojourn_server import Context
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer, replay
from tests.harness import ServerProcess, lasting_port, model_config
from tests.web.browser.support import follow, press, replies, say, standing
from tests.web.support import AUTHORITY, FREE_PORT, write_pems

SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""
CREATE = """import("./ui/api/connect.js")
    .then(({ call }) => call("CreateSession", { sessionId: "s" }))"""


def echo(request):
    return f"You said {request.messages[-1].text}"


def test_a_reply_streams_over_tls(page, tmp_path):
    tls = write_pems(tmp_path, AUTHORITY)
    del tls["client_ca"]
    script = [Reply(["Half", gate := Gate(), " and half."])]
    with ScriptedServer(script, http=FREE_PORT, tls=tls) as server:
        page.goto(f"https://{server.http_address}/")
        expect(page.get_by_role("heading", name="Sessions", exact=True)).to_be_visible()
        page.evaluate(CREATE)
        page.goto(f"https://{server.http_address}/#/sessions/s")
        say(page, "Go.")
        expect(replies(page)).to_have_text(["Half"])
        gate.open()
        expect(replies(page)).to_have_text(["Half and half."])


def test_send_steer_and_cancel(serve, page):
    serve([Reply(["Once upon ", Gate()]), Reply(["A short ", Gate()])]).open()
    expect(page.get_by_text("No sessions yet")).to_be_visible()
    press(page, "New session")
    page.keyboard.press("Enter")
    say(page, "Tell a story.")
    expect(replies(page)).to_have_text(["Once upon"])
    expect(standing(page)).to_have_text("The model is at work.")
    say(page, "Shorter.", "Control+Enter")
    expect(replies(page)).to_have_text(["Once upon", "A short"])
    press(page, "Cancel turn")
    expect(standing(page)).to_contain_text("The last turn was cancelled.")
    expect(replies(page)).to_have_text(["Once upon", "A short"])


def test_a_double_click_does_not_cancel_the_next_turn_too(serve, page):
    site = serve([Reply(["One ", Gate()]), Reply(["Two ", gate := Gate(), "ends."])])
    for text in "one", "two":
        site.client.session("s", agent="default").cast(text)
    site.open("sessions/s")
    expect(replies(page)).to_have_text(["One"])
    press(page, "Cancel turn")
    expect(replies(page)).to_have_text(["One", "Two"])
    expect(standing(page)).to_have_text("The model is at work.")
    page.get_by_role("button", name="Cancel turn").dispatch_event("click", {"detail": 2})
    say(page, "Go on.")
    expect(standing(page)).to_contain_text("1 turn queued.")
    gate.open()
    expect(replies(page).nth(1)).to_have_text("Two ends.")


def test_edit_and_fork(serve, page):
    site = serve(echo)
    for text in "one", "two":
        site.client.session("s", agent="default").call(text)
    site.open("sessions/s")
    press(page.get_by_role("article").last, "Rewind")
    page.get_by_label("Then send").fill("three")
    press(page.get_by_role("dialog"), "Rewind")
    expect(replies(page)).to_have_text(["You said one", "You said three"])
    press(page.get_by_role("article").first, "Fork here")
    expect(page.get_by_role("link", name="fork of s")).to_be_visible()
    expect(replies(page)).to_have_text(["You said one"])


def test_a_kill_in_mid_reply_shows_no_text_twice(tmp_path, page):
    script = ["First.", Reply(["Once upon ", Gate()]), Reply(["Once upon ", gate := Gate(), "it."])]
    address = f"127.0.0.1:{lasting_port()}"
    with (
        ScriptedModel(script) as model,
        ServerProcess(tmp_path, f'http = "{address}"' + model_config(model)) as server,
    ):
        page.goto(f"http://{address}/")
        press(page, "New session")
        press(page, "Create")
        say(page, "Hello.")
        say(page, "Tell a story.")
        expect(replies(page)).to_have_text(["First.", "Once upon"])
        server.kill()
        expect(standing(page)).to_contain_text("Reconnecting")
        server.start()
        expect(page.get_by_text("The turn goes on after a restart.")).to_be_visible()
        expect(replies(page)).to_have_text(["First.", "Once upon"])
        gate.open()
        expect(standing(page)).to_have_text("It waits for the next message.")
        expect(replies(page)).to_have_text(["First.", "Once upon it."])
        expect(page.locator(".message")).to_have_text(["Hello.", "Tell a story."])


def test_a_command_whose_answer_is_lost_applies_once(serve, page):
    site = serve(echo)
    (session := site.client.session("s", agent="default")).call("one")
    site.open("sessions/s")

    def lose_answer(route):
        route.fetch()
        route.abort()

    page.route("**/Submit", lose_answer, times=1)
    say(page, "two")
    say(page, "two")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("")
    assert [turn.input.text for turn in session.turns()] == ["one", "two", "two"]


def test_a_hidden_tab_hangs_up_and_catches_up(serve, page):
    site = serve(echo)
    (session := site.client.session("s", agent="default")).call("one")
    with page.expect_response("**/WatchSession"):
        site.open("sessions/s")
    with page.expect_event("requestfailed", lambda request: "WatchSession" in request.url):
        page.evaluate(SET_HIDDEN, True)
    session.call("two")
    page.evaluate(SET_HIDDEN, False)
    expect(replies(page)).to_have_text(["You said one", "You said two"])


def test_a_running_call_shows_its_progress(serve, page):
    async def index(context: Context) -> str:
        """Indexes pages."""
        context.progress("Reading", done=3, total=10)
        await asyncio.Future()

    config = {"agents": {"default": {"tools": ["index"]}}, "tools": {"index": {"python": index}}}
    site = serve([Call("index")], **config)
    site.client.session("s", agent="default").cast("Go.")
    site.open("sessions/s")
    expect(page.get_by_text("Reading · 3 of 10")).to_be_visible()
    expect(standing(page)).to_have_text("index is running.")


def test_a_long_session_is_read_from_its_end(serve, page):
    site = serve(echo)
    roles = "user", "assistant"
    history = [{"role": role, "content": f"{role} {n}"} for n in range(500) for role in roles]
    site.client.session("s", history=history).call("last")
    site.open("sessions/s")
    expect(replies(page).last).to_have_text("You said last")
    expect(replies(page).last).to_be_in_viewport()
    shown = replies(page).count()
    assert shown < 100
    press(page, "Show earlier")
    expect(replies(page)).not_to_have_count(shown)
    texts = replies(page).all_text_contents()[:-1]
    assert texts == [f"assistant {n}" for n in range(500 - len(texts), 500)]


def test_a_turn_has_its_cost_and_exact_request_and_can_be_saved_as_a_test(serve, page, tmp_path):
    prices = {"scripted": {"input": 2, "output": 10}}
    site = serve([Reply("Hello.", usage=(1000, 100))], prices=prices)
    site.client.session("s", agent="default").call("Hi.")
    site.open("sessions/s")
    follow(page, "Turn 1")
    expect(page.get_by_role("list", name="Timeline")).to_contain_text("1.1K tokens · $0.0030")
    expect(page.get_by_role("list", name="Events")).to_contain_text("turn_finished")
    follow(page, "Request")
    page.reload()
    with page.expect_download() as request:
        press(page.get_by_role("region", name="Request"), "Download")
    assert request.value.path().read_bytes() == site.model.requests[0].raw

    press(page, "Save as a test")
    with page.expect_download() as recording:
        press(page.get_by_role("dialog"), "Download")
    recording.value.save_as(file := tmp_path / recording.value.suggested_filename)
    with ScriptedModel(["Hello."]) as model:
        agents = {"default": {"model": "scripted:model"}}
        config = {"providers": {"scripted": model.provider("openai-chat")}, "agents": agents}
        # A replay runs an event loop, and the browser's driver has this thread's.
        with ThreadPoolExecutor() as other:
            assert other.submit(replay, file, config=config).result().passed
