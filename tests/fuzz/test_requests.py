"""Whatever is in a request, it is refused by name or accepted, and its session goes on.

FUZZ_SEEDS=50 runs more seeds, and FUZZ_SEED=17 begins at another.
"""

import itertools

from sojourn import v1 as pb
from tests.fuzz.corpus import corpus
from tests.fuzz.messages import Samples, paths
from tests.fuzz.states import STATES
from tests.fuzz.trial import Trial, describe, seeds, tracebacks
from tests.harness import PATIENCE, Stream

COMMANDS_PER_SESSION = 12
# The RPCs that carry a spec or options, each with the fields that make a plain request of it.
HELLO = {"input": {"text": "Hello."}}
RPCS = {
    "CreateSession": {},
    "RunTurn": {"agent": {}, **HELLO},
    "Converse": {"agent": {}},
    "StartWorkflow": {"name": "announce", "input_json": '{"version": "1"}'},
    "ForkSession": {},
    "PreviewRequest": HELLO,
}


async def enter(trial, state, session_id):
    await STATES[state](trial.client, session_id)
    shown = [await trial.client.session(session_id)]
    if shown[0].workflow:
        shown.append((await trial.client.GetWorkflow(session_id=session_id)).workflow)
    trial.fuzzer.nearby = Samples([*shown, *await trial.client.events(session_id)])


@seeds
async def test_commands(seed, tmp_path, caplog):
    every_path = list(paths(pb.Command.DESCRIPTOR))
    kinds = pb.Command.DESCRIPTOR.oneofs_by_name["kind"].fields
    async with Trial(seed, corpus().command_samples, tmp_path).running() as trial:
        random, fuzzer = trial.random, trial.fuzzer
        # Every kind comes up as often again, or those with few fields would meet few states.
        todo = every_path + [
            random.choice([path for path in every_path if path[0] == kind]) for kind in [*kinds] * 6
        ]
        random.shuffle(todo)
        for number, state in zip(
            range(0, len(todo), COMMANDS_PER_SESSION), itertools.cycle(STATES)
        ):
            await enter(trial, state, session_id := f"{state}-{number}")
            for index, path in enumerate(todo[number : number + COMMANDS_PER_SESSION]):
                sent = pb.Command(id=f"command-{index}")
                kind = path[0] if path[0] in kinds else random.choice(kinds)
                fuzzer.put_plausible(sent, kind)
                fuzzer.spoil(sent, path)
                if random.random() < 0.2:
                    fuzzer.spoil(sent, random.choice([p for p in every_path if p[0] == kind]))
                call = trial.client.submit(sent, session_id)
                await trial.attempt(session_id, describe(path, sent), call)
            await trial.leave(session_id)
    assert fuzzer.reached == set(every_path)
    assert trial.verdicts["accepted"] > len(todo) / 5
    assert tracebacks(caplog) == []


async def attach(client, request):
    stream = Stream(client.stub.Converse(iter([pb.ConverseRequest(attach=request)])))
    await stream.until(lambda: stream.session)
    stream.call.cancel()
    return stream.session.id


async def send(client, rpc, request, made):
    """Notes the id of the session that the request made or used."""
    if rpc == "Converse":
        made.append(await attach(client, request))
        return
    response = await getattr(client.stub, rpc)(request, timeout=PATIENCE)
    shown = getattr(response, "session", None) or getattr(response, "workflow", None)
    made.extend([shown.id] if shown else [])


@seeds
async def test_specs_and_options(seed, tmp_path, caplog):
    types = {rpc: pb.Attach if rpc == "Converse" else getattr(pb, f"{rpc}Request") for rpc in RPCS}
    ways = {}
    for rpc, kind in types.items():
        for path in paths(kind.DESCRIPTOR):
            ways.setdefault(path[-1], []).append((rpc, path))
    async with Trial(seed, corpus().command_samples, tmp_path).running() as trial:
        sources = trial.random.sample(sorted(STATES), 4)
        for state in sources:
            await STATES[state](trial.client, state)
        for number, choices in enumerate(ways.values()):
            rpc, path = trial.random.choice(choices)
            reads = rpc in ("ForkSession", "PreviewRequest")
            session_id = trial.random.choice(sources) if reads else f"made-{number}"
            request = trial.fuzzer.spoil(types[rpc](session_id=session_id, **RPCS[rpc]), path)
            call = send(trial.client, rpc, request, made := [])
            await trial.attempt(session_id, f"{rpc}: {describe(path, request)}", call)
            for session_id in made:
                await trial.leave(session_id)
        for state in sources:
            await trial.leave(state)
    assert {path[-1] for path in trial.fuzzer.reached} == set(ways)
    assert tracebacks(caplog) == []
