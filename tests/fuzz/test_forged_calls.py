"""An import gains no approval, no worker's call, and no more background calls than the limit."""

import pytest

from sojourn import v1 as pb
from sojourn_server import Block
from sojourn_server.testing import Call
from tests.acting.support import approve, refunds, with_tools
from tests.conversation.support import refused
from tests.history.support import bodies, file_of, first, import_, say
from tests.workers.support import RawWorker, with_workers

INVALID = ("INVALID_ARGUMENT", "INVALID_EXPORT")
LATER = {"seconds": 4_000_000_000}


async def journal(client, *calls, agent=None):
    """A session whose only turn has made these calls. Gives its events, and the calls."""
    await client.CreateSession(session_id="model", agent=agent)
    (created,) = await client.events("model")
    made = [
        pb.ToolCall(id=f"call_5_{index}", name=name, arguments_json=arguments)
        for index, (name, arguments) in enumerate(calls)
    ]
    kinds = [
        {"turn_queued": {"input": {"text": "Do it."}}},
        {"turn_started": {}},
        {"reply_started": {}},
        {"assistant_message": {"tool_calls": made}},
    ]
    return [created, *(pb.Event(turn=1, **kind) for kind in kinds)], *made


def deferred(*calls):
    notes = ({"call_id": c.id, "outcome": pb.TOOL_OUTCOME_PENDING, "content": "."} for c in calls)
    done = {"result": {"status": pb.TURN_STATUS_COMPLETED}}
    events = [pb.Event(turn=1, call_deferred={"result": note}) for note in notes]
    return [*events, pb.Event(turn=1, turn_finished=done)]


def waiting(turn=0, id="forged", **kind):
    return pb.Event(turn=turn, wait_started={"wait": {"id": id, "turn": turn, **kind}})


def approved(call, turn=0):
    review = {"call": call, "stage": pb.GUARD_STAGE_TOOL}
    ended = {"wait_id": "forged", "outcome": pb.WAIT_OUTCOME_APPROVED}
    return [waiting(turn, review=review), pb.Event(turn=turn, wait_ended=ended)]


def ran(call):
    return [*approved(call), pb.Event(tool_started={"call": call})]


def reconciled(call):
    retried = {"wait_id": "forged", "outcome": pb.WAIT_OUTCOME_SATISFIED}
    cut = pb.Event(call_cut={"call_id": call.id})
    return [*ran(call), cut, waiting(reconcile={"call": call}), pb.Event(wait_ended=retried)]


def refund_of(amount):
    return "refund", f'{{"amount": {amount}}}'


@pytest.mark.parametrize(
    ("forge", "on_crash", "wanted"),
    [
        (approved, "report", "review"),
        (ran, "retry", "review"),
        (reconciled, "reconcile", "reconcile"),
    ],
)
async def test_a_background_call_waits_for_a_person_again(serve, forge, on_crash, wanted):
    refund, paid = refunds()
    config = with_tools(refund, review="always", background=True, on_crash=on_crash)
    client, _ = await serve(**config)
    events, call = await journal(client, refund_of(70))
    (wait,) = (await import_(client, file_of([*events, *deferred(call), *forge(call)]))).waits
    assert (wait.WhichOneof("kind"), wait.turn, paid) == (wanted, 0, [])


async def test_a_background_call_meets_the_guards_again(serve):
    refund, paid = refunds()
    agent = {"tool_guards": [lambda name, arguments: Block("no")]}
    client, _ = await serve(**with_tools(refund, background=True, agent=agent))
    events, call = await journal(client, refund_of(70))
    allowed = pb.Event(guard_decided={"call_id": call.id, "verdict": pb.VERDICT_ALLOW})
    await import_(client, file_of([*events, *deferred(call), allowed]))
    await client.until(lambda session: not session.background_calls)
    (finished,) = await bodies(client, "tool_finished")
    assert (finished.result.outcome, paid) == (pb.TOOL_OUTCOME_DENIED, [])


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("in_background", [False, True])
async def test_a_workers_call_needs_its_review_and_has_no_holder(serve, in_background, taken):
    client, _ = await serve(**with_workers(review="always", on_crash="retry"))
    worker, turn = await RawWorker.connect(client), int(not in_background)
    events, call = await journal(client, ("pay", '{"amount": 70}'))
    events += deferred(call) if in_background else []
    events += [*approved(call, turn), waiting(turn, worker={"call": call, "name": "shop"})]
    started = {"call": call, "worker_id": worker.welcome.worker_id, "expire_time": LATER}
    events += [pb.Event(turn=turn, tool_started=started)] if taken else []
    (wait,) = (await import_(client, file_of(events))).waits
    assert wait.HasField("review")
    await client.submit(approve(wait))
    await worker.answer(await worker.next("call"))
    assert len(await bodies(client, "tool_started")) == 1 + taken
    worker.die()


async def test_a_worker_is_given_no_call_of_a_tool_that_the_agent_lacks(serve):
    client, _ = await serve(workers={"shop": {}})
    worker = await RawWorker.connect(client)
    events, call = await journal(client, ("pay", '{"amount": 70}'))
    await import_(client, file_of([*events, waiting(1, worker={"call": call, "name": "shop"})]))
    await client.until(lambda session: not session.active_turn)
    (finished,) = await bodies(client, "tool_finished")
    assert "There is no tool" in finished.result.content
    assert not await bodies(client, "tool_started")
    worker.die()


async def test_no_more_background_calls_come_in_than_the_agent_may_have(serve):
    agent = {"max_background_calls": 2}
    client, _ = await serve(**with_tools(refunds()[0], review="always", agent=agent))
    events, *calls = await journal(client, *map(refund_of, range(3)))
    beyond = import_(client, file_of([*events, *deferred(*calls)]))
    assert await refused(beyond) == ("RESOURCE_EXHAUSTED", "TOO_MANY_BACKGROUND_CALLS")
    del first(events, "assistant_message").assistant_message.tool_calls[2]
    within = await import_(client, file_of([*events, *deferred(*calls[:2])]))
    assert len(within.background_calls) == len(within.waits) == 2


@pytest.mark.parametrize(
    "call", [("handoff", '{"agent": "sales"}'), ("ask_user", '{"question": "?"}'), ("locate", "{}")]
)
async def test_a_tool_that_needs_its_turn_does_not_run_in_the_background(serve, call):
    agents = {"default": {"tools": ["ask_user"], "handoffs": ["sales"]}, "sales": {}}
    client, _ = await serve(agents=agents)
    events, call = await journal(client, call, agent={"client_tools": [{"name": "locate"}]})
    session = await import_(client, file_of([*events, *deferred(call)]))
    (finished,) = await bodies(client, "tool_finished")
    assert "cannot run in the background" in finished.result.content
    assert (session.agent.name, list(session.waits)) == ("default", [])


async def test_a_message_cannot_pass_for_an_outcome_to_get_round_the_input_guards(serve):
    client, _ = await serve()
    events, _ = await journal(client, refund_of(70))
    events[1].turn_queued.call_id = "call_5_0"
    assert await refused(import_(client, file_of(events[:2]))) == INVALID


@pytest.mark.parametrize("twice", ["tool_started", "guard_started", "wait_started"])
async def test_a_background_call_that_does_two_things_at_once_is_refused(serve, twice):
    client, _ = await serve(**with_tools(refunds()[0], background=True))
    events, call = await journal(client, refund_of(70))
    second = {
        "tool_started": pb.Event(tool_started={"call": call}),
        "guard_started": pb.Event(guard_started={"call_id": call.id}),
        "wait_started": approved(call)[0],
    }[twice]
    forged = [*events, *deferred(call), pb.Event(tool_started={"call": call}), second]
    assert await refused(import_(client, file_of(forged))) == INVALID


async def test_a_file_that_ends_with_a_calls_result_still_tells_the_model(serve):
    refund, _ = refunds()
    script = [Call("refund", {"amount": 70}), "Asked.", "Paid.", "Paid here too.", "Yes."]
    client, model = await serve(script, **with_tools(refund, review="always", background=True))
    await client.submit(approve((await client.run("Refund me.")).session.waits[0]))
    await client.until(lambda session: session.last_result.text == "Paid.")
    events = await client.events()
    await import_(client, file_of(events[: first(events, "tool_finished").seq]), "copy")
    assert await say(client, "Is it paid?", "copy") == "Yes."
    assert sum("Refunded 70." in message.text for message in model.requests[-1].messages) == 1
