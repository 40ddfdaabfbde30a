"""What a page gets when it comes back with less than the server has."""

from sojourn_server.testing import Call, Gate, Reply
from sojourn_server.transports.http.chat import caller
from tests.web.chat import ASK, LOCATE, Page, of_type, text_of, user

ASKS = {"default": {"tools": ["ask_user"]}}


async def test_posting_a_message_again_takes_no_later_turn_back(start):
    page = Page((await start(["One.", "Two.", "Three."])).web())
    await page.post(user("A"))
    await page.post(user("B", "m2"))
    # `sendMessage()` with no arguments names the last message, just as an edit does.
    assert text_of(await page.post(user("A"), messageId="m1")) == "One."
    assert await page.texts() == [["A"], ["One."], ["B"], ["Two."]]


async def test_posting_a_stopped_message_again_ends_no_other_turn(start):
    site = await start([Reply(["One ", Gate()]), ASK], agents=ASKS)
    page = Page(site.web())
    async with page.open(user("A")) as first:
        await first.until(text_of)
        async with page.open(user("B", "m2")) as second:
            await second.until_waiting_for("earlier-turn")
        await page.act("stop")
    await page.post(user("C", "m3"))
    await page.post(user("B", "m2"))
    assert (await site.grpc().session()).active_turn == 3


async def test_a_stream_that_must_be_resumed_claims_no_call(start):
    site = await start([Reply("Let me see.", calls=[Call("locate")])])
    page, tool = Page(site.web()), {"name": "locate", "for_user": True}
    await site.grpc().CreateSession(session_id="s", agent={"client_tools": [tool]})
    await site.grpc().run("Where?")
    chunks = await page.post(*await page.answered(text="Let me ", state="streaming"))
    assert chunks[-1]["errorText"].startswith("REPLY_RESTARTED")
    (call,) = of_type(await page.post(), "tool-input-available")
    assert not call["providerExecuted"]


async def test_a_snapshot_says_that_it_leaves_older_turns_out(start, monkeypatch):
    site = await start()
    history = [{"role": "user", "text": str(number)} for number in range(10)]
    await site.grpc().CreateSession(session_id="s", history=history)
    page, hint = Page(site.web(), "ag-ui"), {"id": "x", "role": "system", "content": ""}
    for most, is_complete in (1000, True), (10, False):
        monkeypatch.setattr(caller, "MAX_HISTORY_EVENTS", most)
        (snapshot,) = of_type(await page.post(hint), "MESSAGES_SNAPSHOT")
        assert snapshot["metadata"]["complete"] == is_complete
        assert ("before" in snapshot["metadata"]) != is_complete


async def test_two_open_tabs_both_see_a_call_and_one_runs_it(start):
    site = await start([Reply(["One ", gate := Gate()], calls=[Call("locate")])])
    page = Page(site.web())
    async with page.open(user("Where?"), tools=[LOCATE]) as first:
        await first.until(text_of)
        async with page.open() as second:
            await second.until(text_of)
            gate.open()
            calls = of_type(await first.until() + await second.until(), "tool-input-available")
    assert sorted(call["providerExecuted"] for call in calls) == [False, True]


async def test_an_edit_in_a_fork_replaces_the_message(start):
    site = await start(["One.", "Two."])
    page, message = Page(site.web(), "ag-ui"), {"id": "m1", "role": "user", "content": "A"}
    await page.post(message, threadId="original")
    await site.grpc().ForkSession(session_id="original", new_session_id="s")
    await page.post(message | {"content": "B"})
    assert [each["content"] for each in await page.history()] == ["B", "Two."]
