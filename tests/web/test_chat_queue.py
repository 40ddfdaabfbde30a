"""Answers, and long runs of messages, in a list that ends with the user's message."""

import pytest

from sojourn_server.testing import Gate, Reply
from sojourn_server.transports.http.chat import posts
from tests.web.chat import AGENT, ASK, REFUND, TOOLS, Page, of_type, queued_behind, text_of, user
from tests.web.test_chat import with_users  # noqa: F401
from tests.web.test_chat_repeats import said

pytestmark = pytest.mark.usefixtures("chat_shop")
CONFIG = {"agents": {"default": AGENT}, "tools": TOOLS}
YES = {"state": "output-available", "output": "Yes"}
OPEN = "input-available", "approval-requested"


async def behind_a_wait(start, call, *script):
    """The first turn waits for the page, and began to after the second was queued."""
    site = await start([Reply(["Hm", gate := Gate()], calls=[call]), *script], **CONFIG)
    page = Page(site.web())
    async with queued_behind(page, gate) as second:
        await second.until_waiting_for("earlier-answer")
    return site, page


async def answered(page, change):
    messages = await page.history()
    (part,) = [part for part in messages[1]["parts"] if part.get("state") in OPEN]
    part |= change
    part.get("approval", {}).update(approved=False)
    return messages


@pytest.mark.parametrize(
    ("call", "change", "told"),
    [
        (ASK, YES, "Yes"),
        (ASK, {"state": "output-error"}, "declined"),
        (REFUND, {"state": "approval-responded"}, "denied"),
    ],
)
async def test_use_chat_answers_a_reply_with_a_message_queued_behind_it(start, call, change, told):
    site, page = await behind_a_wait(start, call, ASK, "Done.", "Two.")
    chunks = await page.post(*await answered(page, change), messageId="m2")
    assert told in site.server.model.requests[1].results[0].text
    assert (chunks[0]["messageId"], chunks[-1]["finishReason"]) == ("sojourn-1", "tool-calls")
    messages = await answered(page, YES)
    assert text_of(await page.post(*messages, messageId="m2")) == "HmDone."
    assert text_of(await page.post(*messages, messageId="m2")) == "Two."


async def test_ag_ui_declines_a_question_with_a_message_queued_behind_it(start):
    site, _ = await behind_a_wait(start, ASK, "Done.", "Two.")
    page, (wait,) = Page(site.web(), "ag-ui"), (await site.grpc().session()).waits
    resume = [{"interruptId": wait.id, "status": "cancelled"}]
    assert "Two." in str(await page.post(*await page.history(), resume=resume))
    assert await Page(site.web()).texts() == [["A"], ["Hm", "Done."], ["B"], ["Two."]]


async def test_an_answer_that_did_not_arrive_is_taken_with_the_next_message(start):
    site = await start([ASK, "Done.", "Two."], **CONFIG)
    page = Page(site.web())
    await page.post(user("A"))
    assert text_of(await page.post(*await page.answered(**YES), user("B", "m2"))) == "Two."
    assert site.server.model.requests[1].results[0].text == "Yes"


async def test_the_history_says_that_a_turn_waits_for_this_page(with_users):  # noqa: F811
    site = await with_users([ASK, REFUND])
    await site.ann.post(user("A"))
    assert (await site.ann.history())[-1]["metadata"]["status"] == "waiting"
    async with site.ann.open(*await site.ann.answered(**YES)) as events:
        await events.until_waiting_for("staff")
    assert (await site.ann.history())[-1]["metadata"]["status"] == "active"


async def test_a_conversation_goes_on_after_many_turns_with_no_reply(start, monkeypatch):
    monkeypatch.setattr(posts, "MAX_UNSENT", 2)
    site = await start([*(Reply(status=401) for _ in range(5)), "At last."])
    page = Page(site.web(), "ag-ui")
    for number in range(5):
        chunks = await page.post(*await page.history(), said("Hello?", f"m{number}"))
        assert of_type(chunks, "RUN_ERROR")
    messages = *await page.history(), said("Now?", "last")
    assert {message["role"] for message in messages} == {"user"}
    assert text_of(await page.post(*messages)) == "At last."
    assert len(await page.history()) == 7


async def test_a_page_may_post_only_its_last_message(start):
    async with (
        (await start())
        .web()
        .http.post("/ai-sdk/default", json={"id": "s", "message": user("A")}) as response
    ):
        assert "said" in await response.text()


async def test_an_end_user_is_told_which_limit_their_request_is_over(with_users):  # noqa: F811
    site = await with_users([])
    async with site.ann.open(user("A"), padding=[0] * posts.MAX_VALUES) as events:
        assert "post only the last messages" in await events.response.text()
