import itertools

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.harness import (
    Client,
    ServerProcess,
    command,
    kinds,
    model_config,
    reason,
    refusal,
    send,
    steer,
)
from tests.history.support import (
    APIS,
    agent,
    asks_for_summary,
    bodies,
    causes,
    order,
    plain,
    say,
    seen,
    settled,
    summaries,
    with_tools,
    words,
)


def research() -> str:
    """Looks something up."""
    return words(150, "data")


@pytest.mark.parametrize("api", APIS)
async def test_a_known_window_is_never_filled_and_the_journal_keeps_everything(serve, api):
    client, model = await serve(plain, api=api, **agent(context_window=2000, instructions="Rules."))
    model.window = 2000
    for number in range(12):
        await say(client, f"message {number} {words(300)}")

    assert set(await causes(client)) == {pb.COMPACTION_CAUSE_NEARLY_FULL}
    assert not any(request.refusal for request in model.requests)
    last = model.requests[-1]
    assert last.instructions == "Rules."
    assert (await bodies(client, "context_compacted"))[-1].summary in last.messages[0].text
    assert "message 11 " in last.text and "message 0 " not in seen(last)
    assert len(await bodies(client, "turn_queued")) == 12


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])  # whose errors state the window
async def test_an_unknown_window_is_learned_from_one_overflow(serve, api):
    client, model = await serve(plain, api=api)
    model.window = 2000
    for _ in range(14):
        await say(client, words(300))

    overflow, *later = await causes(client)
    assert overflow == pb.COMPACTION_CAUSE_OVERFLOW
    assert set(later) == {pb.COMPACTION_CAUSE_NEARLY_FULL}


@pytest.mark.parametrize("api", APIS)
async def test_compaction_within_a_turn_never_parts_a_call_from_its_result(serve, api):
    rounds = iter([1, 3, 2, 1, 4, 1, 1, 2, 5, 1, 1, 2])

    def script(request):
        if asks_for_summary(request):
            return plain(request)
        calls = [Call("research")] * next(rounds, 0)
        return Reply("" if calls else "done", reasoning="Thinking.", calls=calls)

    client, model = await serve(script, api=api, **with_tools(research, context_window=2000))
    assert await say(client, "go") == "done"
    assert len(await bodies(client, "context_compacted")) >= 2
    assert model.faults == []


async def test_the_compact_command_shortens_the_context_and_its_cost_is_counted(serve):
    client, model = await serve(plain)
    for number in range(10):
        await say(client, f"message {number} {words(100)}")
    before = await client.session()

    compacted = (await order(client, compact={})).context_compacted
    after = await client.session()
    assert after.context_tokens < before.context_tokens / 3
    assert after.usage.input_tokens == before.usage.input_tokens + summaries(model)[0].tokens
    await say(client, "next")
    assert compacted.summary in seen(model.requests[-1])
    for number in range(10):  # each is either summarised or kept
        text = f"message {number} "
        assert (text in summaries(model)[0].text) != (text in seen(model.requests[-1]))


async def test_compacting_nothing_says_so_without_asking_the_model(serve):
    client, model = await serve(plain)
    await client.CreateSession(session_id="s")
    failure = (await order(client, compact={})).compaction_failed.failure
    assert (failure.reason, model.requests) == ("NOTHING_TO_COMPACT", [])


async def test_a_reset_clears_the_context_and_can_carry_a_summary(serve):
    client, model = await serve(["ok", "likes tea", "ok", "ok"])
    await say(client, "my first words")
    reset = (await order(client, reset={"label": "two", "summarize": True})).context_reset
    assert (reset.label, reset.summary) == ("two", "likes tea")
    await say(client, "second")
    assert "likes tea" in seen(model.requests[-1]) and "first" not in seen(model.requests[-1])
    await order(client, reset={})
    await say(client, "third")
    assert seen(model.requests[-1]) == "third"


@pytest.mark.parametrize("failure", [Reply(status=503), Reply(""), Reply("No.", finish="refused")])
async def test_a_reset_whose_summary_fails_keeps_the_context(serve, failure):
    client, model = await serve(["ok", failure, "ok"], providers={"scripted": {"retries": 0}})
    await say(client, "first")
    assert (await order(client, reset={"summarize": True})).HasField("compaction_failed")
    await say(client, "second")
    assert seen(model.requests[-1]) == "first\nok\nsecond"


async def test_a_history_too_large_to_summarise_at_once_is_read_whole_in_slices(serve):
    client, model = await serve(plain)
    for _ in range(6):
        await say(client, "語" * 3000)
    model.window = 1000
    await say(client, "now on a small model")

    read = [request for request in summaries(model) if not request.refusal]
    assert len(read) > 5
    assert all(plain(earlier) in later.text for earlier, later in itertools.pairwise(read))
    assert sum(request.text.count("語") for request in read) == 18000


async def test_a_summary_is_asked_for_within_the_agents_output_limit(serve):
    def script(request):
        if request.body["max_tokens"] > 8192:
            return Reply(status=400, error="max_tokens: 32000 > 8192, which is the maximum allowed")
        return plain(request)

    client, _ = await serve(script, api="anthropic", **agent(max_output_tokens=8192))
    await say(client, "hello")
    assert kinds([await order(client, compact={})]) == ["context_compacted"]


async def test_a_provider_that_always_overflows_fails_the_turn_after_a_few_requests(serve):
    client, model = await serve(plain)
    for _ in range(3):
        await say(client, words(300))
    model.window = 1
    result = (await client.run("hello")).turn.result
    assert result.failure.reason == "CONTEXT_OVERFLOW"
    assert len(model.requests) < 30
    model.window = None
    await say(client, "again")


async def test_instructions_that_nearly_fill_the_window_do_not_compact_every_turn(serve):
    client, model = await serve(plain, **agent(context_window=2000, instructions=words(1350)))
    for _ in range(10):
        await say(client, "hello")
    assert len(summaries(model)) <= 1


async def test_a_failed_early_compaction_neither_fails_the_turn_nor_is_tried_on_every_one(serve):
    def script(request):
        return Reply(status=401) if asks_for_summary(request) else "ok"

    client, model = await serve(script, **agent(context_window=2000))
    for text in (words(700), words(700), *["short"] * 5):
        await say(client, text)
    assert len(await bodies(client, "compaction_failed")) == len(summaries(model))
    assert len(summaries(model)) in (1, 2)


async def held_in_compaction(client, model):
    await say(client, words(700, "old!"))
    model.add(Reply("notes", hold=(gate := Gate())))
    await client.submit(send(words(700, "new!")))
    assert asks_for_summary(await gate.reached)
    return gate


async def test_cancel_stops_a_compaction_and_leaves_the_context_as_it_was(serve):
    client, model = await serve(plain, **agent(context_window=2000))
    gate = await held_in_compaction(client, model)
    await client.submit(command(cancel={}))
    await gate.aborted
    await say(client, "next")
    assert "old!" in seen(model.requests[-1])
    assert await bodies(client, "context_compacted") == []
    assert [f.failure.reason for f in await bodies(client, "compaction_failed")] == ["CANCELLED"]


async def test_a_steer_during_a_compaction_reaches_the_model_after_it(serve):
    client, model = await serve(plain, **agent(context_window=2000))
    gate = await held_in_compaction(client, model)
    await client.submit(steer("and be brief"))
    gate.open()
    assert (await settled(client)).last_result.status == pb.TURN_STATUS_COMPLETED
    text = seen(model.requests[-1])
    assert text.index("notes") < text.index("new!") < text.index("and be brief")


async def test_messages_queue_behind_a_commanded_compaction_which_cancel_ends(serve):
    client, model = await serve(["ok", Reply("notes", hold=(gate := Gate())), "ok"])
    await say(client, "first")
    await client.submit(command(compact={}))
    await gate.reached
    assert reason(await refusal(client.submit(command(reset={})))) == "SESSION_BUSY"
    await client.submit(send("second"))
    await order(client, cancel={})
    await gate.aborted
    assert seen(model.requests[-1]) == "first\nok\nsecond"


async def test_compactions_cut_by_a_crash_are_made_after_it_with_no_client(tmp_path):
    with ScriptedModel(plain) as model:
        config = model_config(model) + "context_window = 2000"
        with ServerProcess(tmp_path, config) as server:
            async with Client(server.address) as client:
                await held_in_compaction(client, model)
                await say(client, "hello", "handoff")
                model.add(Reply("notes", hold=(gate := Gate())))
                await client.submit(command(reset={"summarize": True}), "handoff")
                await gate.reached
                server.kill()
                server.start()

                assert (await settled(client)).last_result.status == pb.TURN_STATUS_COMPLETED
                await settled(client, "handoff")
                (reset,) = await bodies(client, "context_reset", "handoff")
                assert reset.summary.startswith("notes ")
                assert len(await bodies(client, "context_compacted")) == 1
