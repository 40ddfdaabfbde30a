"""Retries, stale tabs and hang-ups must lose nothing, and do nothing twice."""

import asyncio

import pytest

from sojourn_server.testing import Call, Gate, Reply
from sojourn_server.transports.http.chat import posts
from sojourn_server.transports.http.chat.caller import Caller
from tests.harness import until
from tests.web.chat import ASK, LOCATE, Page, of_type, queued_behind, text_of, user

ASKS = {"default": {"tools": ["ask_user"]}}
AGAIN = {"trigger": "regenerate-message"}


def said(text, message_id="m1"):
    return {"id": message_id, "role": "user", "content": text}


@pytest.mark.parametrize(
    ("protocol", "message", "first", "second"),
    [
        ("ai-sdk", user, AGAIN | {"messageId": "sojourn-1"}, AGAIN | {"messageId": "sojourn-2"}),
        ("ai-sdk", user, AGAIN | {"requestId": "a"}, AGAIN | {"requestId": "b"}),
        ("ag-ui", said, *({"runId": r, "forwardedProps": {"regenerate": True}} for r in "ab")),
    ],
)
async def test_a_repeated_regeneration_happens_once(start, protocol, message, first, second):
    site = await start(["One.", "Two.", "Three.", "Four."])
    page = Page(site.web(), protocol)
    await page.post(message("A"))
    for body, count in (first, 2), (first, 2), (second, 3), (first, 3):
        chunks = await page.post(message("A"), **body)
        assert len(site.server.model.requests) == count
        assert ("Two." if count == 2 else "Three.") in str(chunks)


async def test_a_regeneration_with_no_id_joins_one_that_is_running(start):
    site = await start(["One.", Reply(["Two", gate := Gate(), "."]), "Three."])
    page = Page(site.web())
    await page.post(user("A"))
    async with page.open(user("A"), **AGAIN) as first:
        await first.until(text_of)
    async with page.open(user("A"), **AGAIN) as second:
        await second.until(text_of)
        gate.open()
        assert text_of(await second.until()) == "Two."
    assert text_of(await page.post(user("A"), **AGAIN)) == "Three."


@pytest.mark.parametrize("how", [{}, {"messageId": "m1"}, AGAIN])
async def test_a_stale_tab_undoes_no_edit(start, how):
    page = Page((await start()).web())
    for text in "ABC":
        await page.post(user(text), messageId="m1")
    for text in "AB":
        assert await page.refusal(user(text), **how) == "TURN_REWOUND"
    assert await page.texts() == [["C"], ["You said: C"]]


async def test_an_earlier_text_comes_back_only_on_request_and_once(start):
    site = await start()
    page, back = Page(site.web(), "ag-ui"), {"runId": "back", "forwardedProps": {"edit": True}}
    for text in "AB":
        await page.post(said(text), threadId="original")
    await site.grpc().ForkSession(session_id="original", new_session_id="s")
    assert await page.refusal(said("A")) == "TURN_REWOUND"
    assert text_of(await page.post(said("A"), **back)) == "You said: A"
    await page.post(said("C"))
    assert await page.refusal(said("A"), **back) == "TURN_REWOUND"
    assert (await page.history())[0]["content"] == "C"


async def test_a_stale_tab_does_not_put_redacted_words_back(start):
    site = await start(lambda _: "Noted.")
    page, message = Page(site.web()), user("My card is 4242.")
    await page.post(message)
    (queued,) = [each for each in await site.grpc().events() if each.HasField("turn_queued")]
    await site.grpc().RedactMessage(session_id="s", seq=queued.seq)
    await page.post(message)
    for how in {"messageId": "m1"}, AGAIN:
        assert await page.refusal(message, **how) == "TURN_REWOUND"
    assert "4242" not in str(await page.history())
    await page.post(user("My card is lost."), messageId="m1", edit=True)
    assert await page.texts() == [["My card is lost."], ["Noted."]]


async def test_a_queued_message_leaves_a_later_question_open(start):
    site = await start([Reply(["Hm", gate := Gate()], calls=[ASK]), "Done.", "Two."], agents=ASKS)
    page = Page(site.web())
    async with queued_behind(page, gate) as second:
        await second.until_waiting_for("earlier-answer")
        async with page.open(user("B", "m2")) as repeated:
            await repeated.until_waiting_for("earlier-answer")
        reply = (await page.history())[1]
        reply["parts"][-1] |= {"state": "output-available", "output": "Yes"}
        assert text_of(await page.post(reply)) == "Done."
        assert text_of(await second.until()) == "Two."


@pytest.mark.parametrize(("protocol", "message"), [("ai-sdk", user), ("ag-ui", said)])
async def test_every_unsent_message_is_taken_once_and_in_order(start, protocol, message):
    site = await start()
    page = Page(site.web(), protocol)
    await page.post(message("A"))
    # The second could never be sent, and must not hold the others back.
    messages = [message(text, f"m{n}") for n, text in enumerate(["A", " ", "B", "C"], 1)]
    for _ in range(2):
        assert "You said: C" in str(await page.post(*messages))
    texts = [texts[0] for texts in await Page(site.web()).texts()]
    assert texts[::2] == ["A", "B", "C"]
    many = [message("D", f"n{n}") for n in range(posts.MAX_UNSENT + 2)]
    assert await page.refusal(*many) == "TOO_LARGE"


async def test_a_fork_does_not_take_its_parents_message_for_an_unsent_one(start):
    site = await start()
    page = Page(site.web())
    await page.post(user("A"), id="original")
    await site.grpc().ForkSession(session_id="original", new_session_id="s")
    await page.post(user("A"), user("B", "m2"))
    assert (await page.texts())[::2] == [["A"], ["B"]]


async def test_a_question_that_no_stream_shows_does_not_hold_up_the_last_message(start):
    page = Page((await start([ASK, "Fine."], agents=ASKS)).web())
    assert text_of(await page.post(user("A"), user("B", "m2"))) == "Fine."


@pytest.mark.parametrize("by", ["default", "clerk"])
async def test_a_call_that_a_hang_up_kept_from_the_page_goes_to_the_next(start, monkeypatch, by):
    tools = {"client_tools": {"locate": {"for_user": True}}}
    agents = {"default": tools | {"subagents": ["clerk"]}, "clerk": tools | {"description": "x"}}
    first = [Call("clerk", {"task": "Go."})] if by == "clerk" else []
    site = await start([*first, Call("locate"), "Done.", "Done."], agents=agents)
    submit, claimed, gone = Caller.submit, asyncio.Event(), asyncio.Event()

    async def slow_to_claim(self, session_id, command):
        ack = await submit(self, session_id, command)
        if command.HasField("claim_tool") and not claimed.is_set():
            claimed.set()
            await gone.wait()
        return ack

    monkeypatch.setattr(Caller, "submit", slow_to_claim)
    page = Page(site.web())
    posting = asyncio.create_task(page.post(user("Where?"), tools=[LOCATE]))
    await claimed.wait()
    posting.cancel()
    await asyncio.wait([posting])
    # A round trip gives the server the time to see that the connection has closed.
    await page.history()
    gone.set()
    await until(site.grpc().session, lambda s: any(not w.client_tool.claimed for w in s.waits))
    assert not of_type(await page.post(), "tool-input-available")[-1]["providerExecuted"]
    answer = {"state": "output-available", "output": "Oslo", "providerExecuted": False}
    assert text_of(await page.post(*await page.answered(**answer))) == "Done."
