"""Searches, forks, exports, imports and deletes of large sessions."""

import asyncio

from benchmarks.abuse.caller import Caller, calls, outcome, outcomes, tally, tool_outcomes
from benchmarks.abuse.case import begin, case
from benchmarks.abuse.cases.files import archive
from sojourn import v1 as pb
from sojourn_server.api.archive import Encoder, Kind

# Normalising these takes time that grows with the square of their number.
MARKS = "a" + "\u0301" * 50_000 + "\u0316" * 50_000


async def _export_of(abuser: Caller, more: list[pb.Event]) -> list[bytes]:
    """A real session's first event, and then these."""
    await abuser.CreateSession(session_id="seed")
    [created] = (await abuser.ListEvents(session_id="seed")).events
    encoder = Encoder()
    data = bytearray(encoder.begin("seed"))
    for seq, event in enumerate([created, *more], 1):
        event.seq = seq
        event.time.CopyFrom(created.time)
        data += encoder.record(Kind.EVENT, event.SerializeToString())
    data += encoder.end()
    return [bytes(data[at : at + 2**20]) for at in range(0, len(data), 2**20)]


async def long_export(abuser: Caller, events: int = 100_000) -> list[bytes]:
    anchors = [pb.Event(anchor_set={"label": f"{n:0200}"}) for n in range(events)]
    return await _export_of(abuser, anchors)


async def _fill_with_files(abuser: Caller) -> None:
    for seed in range(10):
        await abuser.turn(session_id="s", files=[archive(seed)])


@case()
async def search_for_marks(abuser: Caller) -> str:
    """A search for 200 KB of combining marks"""
    await abuser.turn(session_id="s")
    return await outcome(abuser.SearchSession(session_id="s", query=MARKS))


@case()
async def search_in_marks(abuser: Caller) -> str:
    """A search in 200 KB of combining marks"""
    await abuser.turn(MARKS, "s", "roomy")
    return await outcome(abuser.SearchSession(session_id="s", query="a"))


@case()
async def large_search(abuser: Caller) -> str:
    """A search in 30 MB"""
    await abuser.turn(calls("read", words=6_000_000), "s", "tools")
    begin()
    return await outcome(abuser.SearchSession(session_id="s", query="absent"))


@case()
async def many_recalls(abuser: Caller) -> str:
    """64 recalls over 5,000 memories"""
    for batch in range(50):
        facts = (f"Fact {batch}.{n}: " + "it is so " * 20 for n in range(100))
        step = {"calls": [{"name": "remember", "arguments": {"text": each}} for each in facts]}
        await abuser.turn([step], agent="mindful")
    begin()
    turn = abuser.turn(calls("recall", 64, query="fact"), "s", "mindful")
    return await tool_outcomes(abuser, turn, "s")


@case()
async def large_import(abuser: Caller) -> str:
    """An import of 100,000 events"""
    return await outcome(abuser.import_(await long_export(abuser)))


@case()
async def import_of_queue(abuser: Caller) -> str:
    """An import of 50,000 queued turns"""
    queued = [pb.Event(turn=n + 1, turn_queued={"input": {"text": "hi"}}) for n in range(50_000)]
    pieces = await _export_of(abuser, [pb.Event(session_paused={}), *queued])
    return await outcome(abuser.import_(pieces))


@case()
async def large_fork(abuser: Caller) -> str:
    """A fork of 100,000 events"""
    await abuser.import_(await long_export(abuser), "s")
    begin()
    return await outcome(abuser.ForkSession(session_id="s"))


@case()
async def many_forks(abuser: Caller) -> str:
    """100 forks of a 4 MB session"""
    await abuser.turn("word " * 800_000, "s", "roomy")
    begin()
    return tally([await outcome(abuser.ForkSession(session_id="s")) for _ in range(100)])


@case()
async def large_export(abuser: Caller) -> str:
    """An export of 300 MB of files"""
    await _fill_with_files(abuser)
    begin()
    return await outcome(abuser.export("s"))


@case()
async def large_delete(abuser: Caller) -> str:
    """A delete of 300 MB of files"""
    await _fill_with_files(abuser)
    begin()
    got = await outcome(abuser.DeleteSession(session_id="s"))
    await asyncio.sleep(2)
    return got


@case()
async def many_catch_ups(abuser: Caller) -> str:
    """200 readers of 20,000 past events, which stall"""
    await abuser.import_(await long_export(abuser, 20_000), "s")
    begin()
    slow = Caller(abuser.address, "abuser", ("grpc.http2.bdp_probe", 0))
    watches = [slow.WatchSession(session_id="s", after_seq=0) for _ in range(200)]
    await asyncio.sleep(5)
    return f"{sum(not watch.done() for watch in watches)} stay open"


@case()
async def many_previews(abuser: Caller) -> str:
    """50 previews of a 4 MB request"""
    await abuser.turn("word " * 800_000, "s", "roomy")
    begin()
    return await outcomes(abuser.PreviewRequest(session_id="s") for _ in range(50))
