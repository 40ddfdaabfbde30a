"""A long conversation is read a page at a time."""

from sojourn_server.testing import Gate, Reply
from sojourn_server.transports.http.chat.caller import Caller
from tests.web.chat import Page, of_type, queued_behind, user


async def pages(page, **query):
    found = []
    while True:
        async with page.http.get(f"{page.api}/s/messages", params=query) as response:
            answer = await response.json()
        found.append(answer["messages"])
        if answer["complete"]:
            return found
        query["before"] = answer["before"]


async def test_the_pages_add_up_to_the_conversation(start):
    site = await start([Reply(["One ", gate := Gate(), "whole."]), *"abcde"])
    page = Page(site.web())
    # The first reply is written after the second message, and yet belongs to an older page.
    async with queued_behind(page, gate) as second:
        await second.until()
    for message in user("C", "m3"), user("D", "m4"), user("E", "m3"), user("F", "m5"):
        await page.post(message)
    found = await pages(page, limit=1)
    assert [messages[0]["parts"][0]["text"] for messages in found] == [*"FEBA"]
    assert [each for messages in reversed(found) for each in messages] == await page.history()


async def test_a_page_reads_only_the_end_of_a_long_journal(start, monkeypatch):
    site, call, read = await start(), Caller.call, []
    history = [{"role": "user", "text": str(number)} for number in range(1500)]
    await site.grpc().CreateSession(session_id="s", history=history)

    async def counted(self, rpc, request):
        response = await call(self, rpc, request)
        read.extend(getattr(response, "events", ()))
        return response

    monkeypatch.setattr(Caller, "call", counted)
    page = Page(site.web(), "ag-ui")
    assert len(await page.history()) == 100
    assert len(read) < (await site.grpc().session()).last_seq / 3
    hint = {"id": "x", "role": "system", "content": ""}
    (snapshot,) = of_type(await page.post(hint), "MESSAGES_SNAPSHOT")
    older = await pages(page, before=snapshot["metadata"]["before"], limit=1000)
    messages = [*older[1], *older[0], *snapshot["messages"]]
    assert [each["content"] for each in messages] == [each["text"] for each in history]


async def test_a_bad_cursor_or_limit_is_refused(start):
    page = Page((await start()).web())
    await page.post(user("A"))
    for query in "before=x", "before=1-99999", "limit=0", "limit=1001", "limit=²":
        async with page.http.get(f"{page.api}/s/messages?{query}") as response:
            assert response.headers["Sojourn-Reason"] == "INVALID_ARGUMENT"
