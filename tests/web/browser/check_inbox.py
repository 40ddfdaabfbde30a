"""Answering what waits for a person."""

import asyncio
import threading

import pytest
from playwright.sync_api import expect

import sojourn
from sojourn_server import Review
from sojourn_server.store.notices import Notices
from sojourn_server.testing import Call, Reply, ScriptedModel
from tests.access.support import secret_of
from tests.cli.support import REFUND
from tests.cli.support import SHOP as CRASHING_SHOP
from tests.harness import PATIENCE, ServerProcess, lasting_port, model_config
from tests.web.browser.support import SHOP, press, replies, sign_in

LARGE = 2**63 + 1
NOTE_EMPTY = """new MutationObserver(() => {
    window.wasEmpty ||= document.body.textContent.includes("Nothing waits");
}).observe(document.body, { childList: true, subtree: true })"""


def shopkeeper(request):
    if request.results:
        return request.results[0].text
    if request.text == "ask":
        return Call("ask_user", {"question": "Which size?", "choices": ["Small", "Large"]})
    return Call("refund", {"order": LARGE, "amount": 500})


def test_approve_edit_deny_and_answer(serve, page):
    site = serve(shopkeeper, **SHOP)
    names = "approve", "edit", "deny", "ask"
    for name in names:
        site.client.session(name, agent="default").call(name)
    site.open("inbox")
    cards = {
        name: page.locator(".wait", has=page.get_by_role("link", name=name, exact=True))
        for name in names
    }
    expect(cards["approve"]).to_contain_text(str(LARGE))
    press(cards["approve"], "Approve")
    expect(cards["approve"]).to_have_count(0)
    press(cards["edit"], "Edit")
    field = cards["edit"].get_by_label("Edited version")
    edited = field.input_value().replace("500", "50")
    field.fill("{")
    press(cards["edit"], "Approve")
    expect(cards["edit"].get_by_role("alert")).to_be_visible()
    field.fill(edited)
    press(cards["edit"], "Approve")
    expect(cards["edit"]).to_have_count(0)
    cards["deny"].get_by_label("Comment").fill("Too late.")
    press(cards["deny"], "Deny")
    expect(cards["deny"]).to_have_count(0)
    press(cards["ask"], "Large")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    results = f"Refunded 500 on {LARGE}.", f"Refunded 50 on {LARGE}.", "Too late.", "Large"
    for name, result in zip(names, results, strict=True):
        assert result in site.client.session(name).wait(1).text


@pytest.mark.parametrize(("stage", "text"), [("input", "My message."), ("output", "Its reply.")])
def test_a_guards_review_shows_the_text_in_question(serve, page, stage, text):
    agents = {"default": {f"{stage}_guards": [lambda text: Review("Is it fair?")]}}
    site = serve(["Its reply."], agents=agents)
    site.client.session("s", agent="default").call("My message.")
    site.open("sessions/s")
    expect(page.locator(".wait pre")).to_have_text(text)
    press(page, "Approve")
    expect(replies(page)).to_have_text(["Its reply."])


def test_the_review_of_a_command_step_shows_what_will_run(serve, page):
    steps = {"greet": {"command": ["echo", "{input.name}"], "review": "always"}}
    site = serve(workflows={"hello": {"steps": steps}})
    workflow = site.client.start_workflow("hello", {"name": "the world"})
    site.open(f"sessions/{workflow.id}/transcript")
    expect(page.locator(".wait")).to_contain_text("echo 'the world'")
    press(page, "Edit")
    expect(page.locator(".wait figcaption")).to_have_text("Without your edit, it runs")


def test_a_call_that_cannot_be_shown_whole_cannot_be_approved(serve, page):
    def note(text: str) -> str:
        """Keeps a note."""
        return "Kept."

    tools = {"note": {"python": note, "review": "always"}}
    call = Call("note", {"text": "x" * 1_100_000})
    site = serve([call], agents={"default": {"tools": ["note"]}}, tools=tools)
    site.client.session("s", agent="default").call("Go.")
    site.open("inbox")
    expect(page.get_by_text("too large for this page")).to_be_visible()
    expect(page.get_by_role("button", name="Approve")).to_be_disabled()


def test_a_call_that_a_crash_cut_is_reconciled(tmp_path, page):
    (tmp_path / "cli_shop.py").write_text(CRASHING_SHOP)
    address = f"127.0.0.1:{lasting_port()}"
    with (
        ScriptedModel([Call("refund", {"amount": 13}), "Done."]) as model,
        ServerProcess(tmp_path, f'http = "{address}"' + model_config(model) + REFUND) as server,
    ):
        with sojourn.Client(server.address) as client:
            client.session("s", agent="default").call("Refund it.")
        page.goto(f"http://{address}/#/sessions/s")
        press(page, "Approve")
        server.process.wait(PATIENCE)
        server.kill()
        server.start()
        page.get_by_label("What happened").fill("The bank has it.")
        press(page, "It succeeded")
        expect(replies(page)).to_have_text(["Done."])
        assert "The bank has it." in model.requests[-1].results[0].text
    assert (tmp_path / "refunds").read_text() == "13\n"


def test_an_emptied_edit_does_not_approve_the_original(serve, page):
    site = serve(shopkeeper, **SHOP)
    (session := site.client.session("s", agent="default")).call("Go.")
    site.open("inbox")
    press(page, "Edit")
    page.get_by_label("Edited version").fill("")
    press(page, "Approve")
    expect(page.locator("textarea:invalid")).to_be_focused()
    press(page, "Deny")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    assert "denied" in session.wait(1).text


def test_an_edit_keeps_the_line_ends_of_an_answer(serve, page):
    steps = {"draft": {"participant": "default", "task": "Write.", "checks": ["editor"]}}
    checks = {"editor": {"approval": "Publish?"}}
    site = serve(["one\r\ntwo"], checks=checks, workflows={"post": {"steps": steps}})
    workflow = site.client.start_workflow("post", {})
    site.open(f"sessions/{workflow.id}/transcript")
    press(page, "Edit")
    (field := page.get_by_label("Edited version")).fill(field.input_value().replace("two", "2"))
    press(page, "Approve")
    expect(page.get_by_text("draft: completed")).to_be_visible()
    assert workflow.info().steps[0].output_json == r'"one\r\n2"'


def test_a_held_reply_of_over_a_mebibyte_can_be_read_to_its_end(serve, page):
    agents = {"default": {"output_guards": [lambda text: Review("Is it fair?")]}}
    site = serve([Reply([text := "wörd " * 220_000 + "The end."])], agents=agents)
    (session := site.client.session("s", agent="default")).call("Go.")
    site.open("inbox")
    press(page, "Show all 1,100,008 characters")
    expect(page.get_by_role("button", name="Show all")).to_have_count(0)
    assert page.locator(".wait pre").text_content() == text
    press(page, "Approve")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    assert session.wait(1).text == text


def test_a_reviewers_inbox_is_loading_until_the_feed_has_caught_up(serve, page, monkeypatch):
    reached, go_on, after = threading.Event(), threading.Event(), Notices.after

    async def held_back(*given):
        reached.set()
        await asyncio.to_thread(go_on.wait, PATIENCE)
        return await after(*given)

    monkeypatch.setattr(Notices, "after", held_back)
    site = serve(shopkeeper, scopes={"all": ["chat"], "reviewer": ["review"]}, **SHOP)
    site.client.session("s", agent="default").call("Go.")
    site.open("inbox")
    page.evaluate(NOTE_EMPTY)
    sign_in(page, secret_of("reviewer"))
    assert reached.wait(PATIENCE)
    expect(page.get_by_role("status")).to_have_text("Loading…")
    go_on.set()
    expect(page.locator(".wait")).to_have_count(1)
    assert not page.evaluate("window.wasEmpty")
    press(page, "Approve")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
