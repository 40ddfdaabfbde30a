"""Each kind of model call is in the ledger once, however it ends."""

import asyncio
import json

import pytest

from sojourn import v1 as pb
from sojourn_server import Block, Review
from sojourn_server.models.tabs import Tab
from sojourn_server.providers import Pass
from sojourn_server.store import ledger
from sojourn_server.store.writer import Writer
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import command, send, steer, until
from tests.ledger.support import MODEL, PRICES, agreed, tokens, total, totals
from tests.workflows.support import one_step

APIS = ("openai-chat", "openai-responses", "anthropic")
LONG = "word " * 400


async def test_a_reply_has_its_keys_its_tokens_and_its_cost(serve):
    client, _ = await serve([Reply("Hi.", usage=(7, 3))], prices=PRICES)
    done = await client.run("hi", owner="ann")
    by = "tenant", "owner", "day", "agent", "model", "purpose"
    ((keys, row),) = (await totals(client, *by)).items()
    today = done.session.create_time.ToDatetime().date().isoformat()
    assert keys == ("default", "ann", today, "default", MODEL, "reply")
    assert (row.calls, row.estimated_calls, tokens(row.usage), row.cost) == (1, 0, (7, 3), 0.037)
    assert row.usage == done.turn.result.usage == done.session.usage


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("how", ["cancel", "steer"])
async def test_stopping_a_reply_does_not_make_it_free(serve, api, how):
    script = [Reply([LONG, Gate(), "end"]), Reply("Next.", usage=(1, 1))]
    client, model = await serve(
        script, api=api, prices=PRICES, providers={"scripted": {"may_truncate": False}}
    )
    stream = await client.attach("s", agent={})
    await stream.submit(send(LONG))
    await stream.until(lambda: stream.preview == LONG)
    await stream.submit(command(cancel={}) if how == "cancel" else steer("Stop."))
    result, row = await stream.result(), await agreed(client)
    assert (row.calls, row.estimated_calls) == (len(model.requests), 1)
    assert all(400 <= count <= 700 for count in tokens(row.usage))
    assert result.usage == row.usage and row.cost > 4


async def test_a_call_that_is_stopped_before_its_first_word_costs_its_input(serve):
    client, _ = await serve([Reply("Never.", hold=(gate := Gate()))])
    await client.CreateSession(session_id="s")
    await client.submit(send(LONG))
    await gate.reached
    await client.submit(command(cancel={}))
    row = await agreed(client)
    assert row.estimated_calls == 1 and row.usage.input_tokens >= 400
    assert (await client.session()).last_result.usage == row.usage


async def test_a_whole_reply_that_is_stopped_at_its_guard_has_the_providers_count(serve):
    judging = []

    async def guard(text):
        judging.append(text)
        await asyncio.Event().wait()

    agents = {"default": {"output_guards": [guard]}}
    client, _ = await serve([Reply("Hi.", usage=(7, 3))], agents=agents)
    await client.CreateSession(session_id="s")
    await client.submit(send("hi"))
    await until(lambda: judging)
    await client.submit(command(cancel={}))
    row = await agreed(client)
    assert (row.calls, row.estimated_calls, tokens(row.usage)) == (1, 0, (7, 3))


@pytest.mark.parametrize("verdict", [Block("no"), Review("look")], ids=["blocked", "held"])
async def test_a_reply_that_a_guard_stops_counts_once(serve, verdict):
    agents = {"default": {"output_guards": [lambda text: verdict]}}
    client, _ = await serve([Reply("Hi.", usage=(7, 3))], agents=agents)
    for wait in (await client.run("hi")).session.waits:
        await client.submit(command(review={"wait_id": wait.id, "decision": "DECISION_APPROVE"}))
    row = await agreed(client)
    assert (row.calls, tokens(row.usage)) == (1, (7, 3))


async def test_a_server_with_no_counts_gets_estimates(serve):
    client, _ = await serve(
        [
            Reply(LONG, usage=None),
            Reply(calls=[Call("x", {"a": LONG})], usage=None),
            Reply("Ok.", usage=None),
        ]
    )
    await client.run("hi")
    first = await agreed(client)
    await client.run("more")
    row = await agreed(client)
    assert 400 <= first.usage.output_tokens <= 700 < row.usage.output_tokens
    assert row.calls == row.estimated_calls == 3
    assert row.usage.estimated_tokens == sum(tokens(row.usage))


async def test_a_try_that_broke_off_counts_and_one_that_was_refused_does_not(serve):
    script = [Reply(LONG, garbage=True), Reply(status=500), Reply("Whole.", usage=(7, 3))]
    client, _ = await serve(script)
    assert (await client.run("hi")).turn.result.text == "Whole."
    row = await agreed(client)
    assert (row.calls, row.estimated_calls) == (2, 1) and row.usage.output_tokens > 400


async def test_a_fallback_counts_under_its_own_name_and_price(serve):
    def script(request):
        return Reply("Hi.", usage=(7, 3)) if request.model == "spare" else Reply(status=401)

    prices = PRICES | {"scripted:spare": {"input": 0, "output": 1_000_000}}
    agents = {"default": {"fallback_models": ["scripted:spare"]}}
    client, _ = await serve(script, agents=agents, prices=prices)
    await client.run("hi")
    assert {name: row.cost for name, row in (await totals(client, "model")).items()} == {
        "scripted:spare": 3
    }


async def test_summaries_planners_and_probes_have_their_purposes(serve):
    def script(request):
        plan = {"stop": True, "delay_seconds": None, "reason": "done"}
        return json.dumps(plan) if "You schedule" in request.instructions else "Noted."

    client, model = await serve(script)
    for text in ("word " * 3000, "two"):
        await client.run(text)
    await client.submit(command(compact={}))
    await until(client.events, lambda events: events[-1].HasField("context_compacted"))
    spec = {"input": {"text": "Go"}, "model_planner": {}, "limits": {"max_iterations": 3}}
    await client.submit(command(start_loop={"spec": spec}))
    await client.until(lambda session: not session.loops)
    calls = {name: row.calls for name, row in (await totals(client, "purpose")).items()}
    assert calls == {"reply": 3, "summary": 1, "planner": 1, "probe": len(model.probes)}
    await agreed(client)


async def test_a_judge_and_a_participant_count_once_each(serve):
    script = [Reply("Cat.", usage=(7, 3)), Reply('{"feedback": "", "passed": true}', usage=(5, 1))]
    step = {"participant": "default", "task": "Write.", "checks": ["c"]}
    client, _ = await serve(
        script,
        checks={"c": {"judge": "scripted:judge", "criteria": "It rhymes."}},
        workflows={"w": {"steps": {"only": step}, "output": "only"}},
    )
    await client.StartWorkflow(name="w", session_id="s", owner="ann")
    await client.until(lambda session: session.HasField("last_result"))
    rows = await totals(client, "owner", "model", "purpose")
    assert {keys: tokens(row.usage) for keys, row in rows.items()} == {
        ("ann", MODEL, "reply"): (7, 3),
        ("ann", "scripted:judge", "judge"): (5, 1),
    }
    await agreed(client)


@pytest.mark.parametrize("cancelled", [False, True], ids=["", "and all are cancelled"])
async def test_a_probe_that_sessions_share_counts_once(serve, cancelled):
    gate, answered = Gate(), []

    def script(request):
        if b"POISON" in request.raw:
            return Reply(status=400, error="no")
        answered.append(request)
        return Reply("OK", usage=(10, 1), hold=gate)

    client, model = await serve(script)
    names = [f"s{number}" for number in range(5)]
    for name in names:
        await client.CreateSession(session_id=name)
        await client.submit(send("POISON"), name)
    await until(lambda: answered and len(model.requests) == len(names) + 1)
    for name in names if cancelled else ():
        await client.submit(command(cancel={}), name)
    gate.open()
    sessions = [await client.until(lambda s: s.HasField("last_result"), name) for name in names]
    assert (await totals(client, "purpose"))["probe"].calls == len(answered)
    spent = sum(session.usage.input_tokens for session in sessions)
    assert spent == (await total(client)).usage.input_tokens


async def test_a_call_that_follows_its_effects_end_reaches_the_sessions_usage(serve, monkeypatch):
    count, first = Tab.count, []

    async def noting(*given, **options):
        first.append(given)
        await count(*given, **options)

    monkeypatch.setattr(Tab, "count", noting)
    client, _ = await serve([Reply("One.", usage=(7, 3))])
    await client.run("hi")
    await count(*first[0][:-1], lambda: asyncio.sleep(0), probing=True)
    await client.until(lambda session: session.usage.input_tokens == 14)
    assert (await agreed(client)).calls == 2


async def test_a_call_outlives_the_deletion_that_cuts_it(serve):
    client, _ = await serve([Reply("One.", usage=(7, 3)), Reply([LONG, Gate()])])
    await client.run("hi")
    stream = await client.attach("s")
    await stream.submit(send("more"))
    await stream.until(lambda: stream.preview == LONG)
    await client.DeleteSession(session_id="s")
    row = await total(client)
    assert (row.calls, row.estimated_calls) == (2, 1) and row.usage.output_tokens > 400


async def test_a_fork_and_an_import_add_no_record_for_what_they_copy(serve):
    gate = Gate()
    script = [Reply("One.", usage=(7, 3)), Reply("Two.", usage=(20, 1), hold=gate)]
    client, model = await serve([*script, *[Reply("More.", usage=(100, 1))] * 2])
    await client.run("hi")
    await client.submit(send("under way"))
    await gate.reached
    fork = (await client.ForkSession(session_id="s", new_session_id="f")).session
    assert (tokens(fork.usage), tokens(fork.inherited_usage)) == ((0, 0), (7, 3))
    export = [piece.data async for piece in client.ExportSession(session_id="s")]
    pieces = [pb.ImportSessionRequest(session_id="i", data=b"".join(export))]
    await client.stub.ImportSession(iter(pieces))
    await client.until(lambda session: session.last_result.text == "More.", "i")
    gate.open()
    original = await client.until(lambda session: session.last_result.text == "Two.")
    fork = (await client.run("on", "f")).session
    assert (tokens(original.usage), tokens(fork.usage)) == ((27, 4), (100, 1))
    row = await total(client)
    assert (row.calls, row.estimated_calls, tokens(row.usage)) == (len(model.requests), 0, (227, 6))


async def test_the_ledger_adds_no_commit_to_a_turn(serve, monkeypatch):
    client, _ = await serve(lambda r: Reply([LONG, Gate()]) if r.text == "cut" else "Hi.")
    await client.run("first")
    commits, commit = [], Writer._commit

    def counting(self, group):
        commits.append(" ".join(sql for writes, _, _ in group for sql, _ in writes))
        return commit(self, group)

    monkeypatch.setattr(Writer, "_commit", counting)
    await client.run("second")
    stream = await client.attach("s")
    await stream.submit(send("cut"))
    await stream.until(lambda: stream.preview)
    await stream.submit(command(cancel={}))
    await client.run("third")
    with_records = [sql for sql in commits if "INTO ledger" in sql]
    assert len(with_records) == 3 and all("INTO events" in sql for sql in with_records)


async def test_erasing_a_label_reaches_the_calls_of_sessions_deleted_before(serve, monkeypatch):
    monkeypatch.setattr(ledger, "MOVE_EVERY", 2)
    client, _ = await serve(lambda _: Reply("Hi.", usage=(7, 3)))
    for session_id, ticket in [("a", "7"), ("b", "7"), ("c", "8")]:
        await client.run("hi", session_id, owner="ann", metadata={"ticket": ticket})
    await client.DeleteSession(session_id="a")
    await client.Erase(label={"key": "ticket", "value": "7"})
    rows = await totals(client, "owner")
    assert {owner: row.calls for owner, row in rows.items()} == {"": 2, "ann": 1}


async def test_an_erased_owners_calls_stay_with_no_name(serve):
    client, _ = await serve(lambda _: Reply("Hi.", usage=(7, 3)))
    for owner in ("ann", "bob"):
        await client.run("hi", owner, owner=owner)
    await client.Erase(owner="ann")
    rows = await totals(client, "owner")
    assert {owner: row.calls for owner, row in rows.items()} == {"": 1, "bob": 1}


async def test_a_check_that_reports_a_cost_and_no_tokens_is_not_free(serve):
    def paid(answer):
        return Pass(usage=pb.Usage(cost_nanos=10**9))

    checks, workflows = {"c": {"python": paid}}, one_step(checks=["c"])
    client, _ = await serve(checks=checks, workflows=workflows)
    await client.StartWorkflow(name="w", session_id="s")
    await client.until(lambda session: session.HasField("last_result"))
    assert (await totals(client, "purpose"))["judge"].cost == 1
