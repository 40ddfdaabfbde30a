"""Much work at once, each piece of it small."""

import asyncio

from benchmarks.abuse.caller import Caller, calls, outcome, outcomes, tally
from benchmarks.abuse.case import case
from benchmarks.script import Script, message


@case(agent="default")
async def slow_turns(abuser: Caller) -> str:
    """2,100 slow turns, at the bystander's provider"""
    return await outcomes(abuser.turn([{"tokens": 1, "gap_ms": 5000}]) for _ in range(2100))


@case()
async def streaming_replies(abuser: Caller) -> str:
    """600 replies that stream 50 tokens a second each, to clients that read them"""

    async def follow(name: str) -> str:
        await abuser.CreateSession(session_id=name)
        watch = abuser.WatchSession(session_id=name)
        turn = asyncio.create_task(outcome(abuser.turn([{"tokens": 250, "gap_ms": 20}], name)))
        async for response in watch:
            if any(update.event.HasField("turn_finished") for update in response.updates):
                break
        return await turn

    return tally(await asyncio.gather(*(follow(f"s{n}") for n in range(600))))


@case()
async def delegation_tree(abuser: Caller) -> str:
    """An agent that delegates to itself, 20 ways at each level"""
    script: Script = [{"tokens": 1, "gap_ms": 500}]
    for _ in range(3):
        script = calls("boss", 20, task=message(script))
    return await outcome(abuser.turn(script, agent="boss"))


@case()
async def many_sessions(abuser: Caller) -> str:
    """5,000 new sessions at once"""
    return await outcomes(abuser.CreateSession() for _ in range(5000))


@case()
async def many_commands(abuser: Caller) -> str:
    """5,000 commands to one session at once"""
    await abuser.CreateSession(session_id="s")
    return await outcomes(abuser.submit("s", anchor={"label": "a"}) for _ in range(5000))


@case()
async def many_watchers(abuser: Caller) -> str:
    """2,000 watchers of a 1 MB reply, which stall"""
    await abuser.CreateSession(session_id="s")
    slow = Caller(abuser.address, "abuser", ("grpc.http2.bdp_probe", 0))
    watches = [slow.WatchSession(session_id="s") for _ in range(2000)]
    await asyncio.gather(*(outcome(watch.read()) for watch in watches))
    got = await outcome(abuser.turn([{"text": "word ", "times": 200_000}], "s"))
    await asyncio.sleep(2)
    return got


@case()
async def large_queues(abuser: Caller) -> str:
    """300 queued turns with 200 KB of options each"""
    for name in "abc":
        await abuser.CreateSession(session_id=name)
        await abuser.submit(name, pause={})
    send = {"input": {"text": "hi"}, "options": {"extra_instructions": "word " * 40_000}}
    return await outcomes(abuser.submit(name, send=send) for name in "abc" * 100)


@case()
async def fast_loops(abuser: Caller) -> str:
    """640 loops that are due each second"""
    spec = {"input": {"text": "hi"}, "every": {"seconds": 1}, "limits": {"unlimited": True}}
    names = [f"s{n}" for n in range(10)]
    await asyncio.gather(*(abuser.CreateSession(session_id=name) for name in names))
    got = await outcomes(abuser.submit(name, start_loop={"spec": spec}) for name in names * 64)
    await asyncio.sleep(4)
    return got
