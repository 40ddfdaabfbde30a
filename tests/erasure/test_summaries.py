"""A summary goes with a message that it was made from, and the other messages come back."""

import pytest

from sojourn_server.core.context import summaries
from tests.erasure.support import MARK, at_rest, call, check_gone, position, redact, running
from tests.harness import command, kinds

FACTS = ["The cat is Tom.", "The dog is Rex.", "The bird is Ida."]
FILLER = "And so on. " * 300


async def do(client, session_id="s", **body):
    await client.submit(command(**body), session_id)
    await at_rest(client, session_id)


async def summarised(client, *texts, **how):
    for text in (*texts, FILLER):
        await client.run(text)
    await do(client, **how or {"compact": {}})


async def facts_seen(client, session_id="s"):
    await client.run("Go on.", session_id)
    return facts_in(client.model.requests[-1])


def facts_in(request):
    assert MARK.encode() not in request.raw
    return [fact for fact in FACTS for _ in range(request.raw.count(fact.encode()))]


@pytest.mark.parametrize("how", [{"compact": {}}, {"reset": {"summarize": True}}])
async def test_the_model_gets_back_what_a_chain_of_summaries_replaced(tmp_path, how):
    async with running(tmp_path) as client:
        await summarised(client, FACTS[0], MARK, call("keep", text="a"), **how)
        await summarised(client, FACTS[1], **how)
        await client.run(FACTS[2])
        await redact(client, "turn_queued", which=1)
        assert await facts_seen(client) == FACTS
        await check_gone(client, tmp_path)
        assert await facts_seen(client, "imported") == FACTS


async def test_an_earlier_summary_stays_until_a_message_of_its_own_goes(tmp_path):
    async with running(tmp_path) as client:
        await summarised(client, "Hello", FACTS[0])
        await summarised(client, FACTS[1], MARK)
        await redact(client, "turn_queued", which=4)
        assert await facts_seen(client) == FACTS[1:2]
        assert b"the weather" in client.model.requests[-1].raw
        await redact(client, "turn_queued")
        assert await facts_seen(client) == FACTS[:2]
        await check_gone(client, tmp_path)


async def test_what_does_not_fit_is_summarised_again(tmp_path):
    agents = {"default": {"context_window": 4000, "tools": ["keep"]}, "helper": {}}
    async with running(tmp_path, agents=agents) as client:
        for text in (FACTS[0], MARK, *[FILLER] * 12):
            await client.run(text)
        await redact(client, "turn_queued", which=1)
        asked = len(client.model.requests)
        assert await facts_seen(client) == []
        assert facts_in(client.model.requests[asked]) == FACTS[:1]
        assert b"the weather" in client.model.requests[-1].raw
        await client.run("Go on.")
        assert kinds(await client.events()).count("summaries_undone") == 1
        await check_gone(client, tmp_path)


async def test_the_oldest_messages_stay_out_where_too_much_would_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(summaries, "MAX_TOKENS", 10_000)
    async with running(tmp_path) as client:
        await summarised(client, FACTS[0], MARK, FILLER * 20)
        await summarised(client, FACTS[1])
        await redact(client, "turn_queued", which=1)
        assert await facts_seen(client) == FACTS[1:2]
        await check_gone(client, tmp_path)


async def test_a_summary_on_request_is_made_from_what_came_back(tmp_path):
    async with running(tmp_path) as client:
        await summarised(client, FACTS[0], MARK)
        await redact(client, "turn_queued", which=1)
        await do(client, reset={"summarize": True})
        assert facts_in(client.model.requests[-1]) == FACTS[:1]


@pytest.mark.parametrize("turn", [4, 6])
async def test_a_rewind_and_a_fork_to_before_the_redaction_get_it_back_too(tmp_path, turn):
    async with running(tmp_path) as client:
        await summarised(client, FACTS[0], MARK)
        await summarised(client, FACTS[1])
        await client.run(FACTS[2])
        await redact(client, "turn_queued", which=1)
        assert await facts_seen(client) == FACTS
        seq = await position(client, "context_compacted")
        await client.ForkSession(session_id="s", new_session_id="early", seq=seq)
        assert await facts_seen(client, "early") == FACTS[:1]
        await do(client, rewind={"turn": turn})
        assert await facts_seen(client) == FACTS[: turn // 2 - 1]
        await check_gone(client, tmp_path)


async def test_a_notice_that_was_carried_over_comes_back_once(tmp_path):
    async with running(tmp_path) as client:
        for text in (MARK, call("keep", text=FACTS[0])):
            await client.run(text)
        await do(client, rewind={})
        await summarised(client, FACTS[1])
        await summarised(client, FACTS[2])
        await redact(client, "turn_queued")
        assert await facts_seen(client) == FACTS
        await check_gone(client, tmp_path)
