"""A crafted export is refused, or becomes a session that goes on. It may record a fault first."""

import copy

import pytest

from sojourn import v1 as pb
from sojourn_server.core.proof import Proof
from tests.fuzz.corpus import corpus
from tests.fuzz.messages import paths
from tests.fuzz.trial import Trial, describe, seeds, tracebacks
from tests.harness import PATIENCE

KINDS = pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields
RESHUFFLES = 40
# These are the log's words for a fault that cost only the session's own work.
CONTAINED = ("a fault in Sojourn was contained", "the effect", "an import could not")


def excerpt(random, kind):
    """A real journal, cut at or after an event of this kind, and that event."""
    places = [
        (journal, index)
        for journal in corpus().journals
        for index, event in enumerate(journal)
        if event.HasField(kind.name)
    ]
    assert places, (
        f"the newest fixture has no {kind.name} event: emit one in tests/compatibility/stories.py, "
        "and write the fixture again as docs/contributing.md says"
    )
    journal, index = random.choice(places)
    events = copy.deepcopy(journal[: index + 1 + random.choice([0, 0, 1, 3, 1000])])
    return events, events[index]


def with_a_bad_field(trial, path):
    events, event = excerpt(
        trial.random, path[0] if path[0] in KINDS else trial.random.choice(KINDS)
    )
    return events, describe(path, trial.fuzzer.spoil(event, path))


def reshuffled(trial):
    """An event is dropped, repeated or made up, and the positions are put right."""
    random = trial.random
    events, event = excerpt(random, random.choice(KINDS))
    index, change = event.seq - 1, random.choice(["drop", "repeat", "generate"])
    if change == "drop":
        del events[index : index + 1]
    elif change == "repeat":
        events.insert(random.randint(min(index, len(events)), len(events)), copy.deepcopy(event))
    else:
        event = pb.Event(time=event.time, turn=random.choice([0, event.turn]))
        trial.fuzzer.put_plausible(event, random.choice(KINDS))
        events.insert(index + 1, event)
    case = f"{change} at {index + 1}: {describe((), event)}"
    for seq, each in enumerate(events, 1):
        each.seq = seq
    return events, case


def excused(events, case):
    """A forger adds what a session records once it has been salvaged."""
    proof, time = Proof(), events[-1].time if events else None
    for event in events:
        proof.take(event)
    failed = {"result": {"status": pb.TURN_STATUS_FAILED}}
    endings = [
        {"session_faulted": {"dropped": True}},
        *({"loop_finished": {"loop": n, "final": {"number": n}}} for n in proof.state.loops),
        *({"turn": turn.number, "turn_finished": failed} for turn in proof.state.open_turns),
    ]
    added = (pb.Event(seq=n, time=time, **each) for n, each in enumerate(endings, len(events) + 1))
    return [*events, *added], f"excused {case}"


async def try_import(trial, session_id, events, case, memories=()):
    data = corpus().export(events, memories, stray_blobs=trial.random.random() < 0.02)
    request = pb.ImportSessionRequest(session_id=session_id, data=data)
    call = trial.client.stub.ImportSession([request], timeout=PATIENCE)
    if await trial.attempt(session_id, case, call):
        await trial.leave(session_id)


@seeds
@pytest.mark.timeout(600)
async def test_imports(seed, tmp_path, caplog):
    ways = {}
    for path in paths(pb.Event.DESCRIPTOR):
        ways.setdefault(path[-1], []).append(path)
    async with Trial(seed, corpus().event_samples, tmp_path).running() as trial:
        # One import spoils a field on one of the ways to it, and other seeds take other ways.
        cases = [with_a_bad_field(trial, trial.random.choice(each)) for each in ways.values()]
        # The fields that every event has mean something else in each kind.
        common = [path for path in paths(pb.Event.DESCRIPTOR) if path[0] not in KINDS]
        cases += [with_a_bad_field(trial, path) for path in common * 4]
        cases += [reshuffled(trial) for _ in range(RESHUFFLES)]
        cases += [excused(*reshuffled(trial)) for _ in range(RESHUFFLES)]
        for number, (events, case) in enumerate(cases):
            await try_import(trial, f"import-{number}", events, case)
        for number, path in enumerate(paths(pb.Memory.DESCRIPTOR)):
            memory = trial.fuzzer.spoil(pb.Memory(id="m", scope="session/s", text="Tea."), path)
            events = corpus().journals[0][:1]
            await try_import(trial, f"memory-{number}", events, describe(path, memory), [memory])
    assert {path[-1] for path in trial.fuzzer.reached} >= set(ways)
    assert trial.verdicts["accepted"] > len(cases) / 5
    assert [line for line in tracebacks(caplog) if not any(map(line.__contains__, CONTAINED))] == []
