"""Cases that stop the server or its disk for everyone. They are judged by what is left after."""

import asyncio
import contextlib
import resource
import sqlite3
import sys
from collections.abc import Awaitable, Callable

from benchmarks.abuse.bystander import Finding
from benchmarks.abuse.caller import Caller, calls, outcome, tally
from benchmarks.abuse.site import Site
from benchmarks.rig import PATIENCE
from benchmarks.script import message
from sojourn import v1 as pb

Mishap = Callable[[Site], Awaitable[tuple[str, bool]]]
"""Gives what came of it, and whether that is as it should be."""
_PAGE = 4096


async def _send(caller: Caller, session_id: str, agent: str, text: str) -> None:
    await caller.CreateSession(session_id=session_id, agent={"name": agent})
    await caller.submit(session_id, send={"input": {"text": text}})


async def crashing_tool(site: Site) -> tuple[str, bool]:
    """A tool that segfaults, beside 200 slow turns"""
    caller, slow = site.caller("bystander"), message([{"tokens": 1, "gap_ms": 4000}])
    await asyncio.gather(*(_send(caller, f"s{n}", "small", slow) for n in range(200)))
    await outcome(_send(site.caller("abuser"), "bad", "tools", message(calls("parse"))))
    crashes, finished = 0, 0
    async with asyncio.timeout(PATIENCE):
        while True:
            await asyncio.sleep(0.2)
            if not site.alive:
                crashes += 1
                await site.stop()
                await site.start()
                caller = site.caller("bystander")
            if await outcome(listing := caller.ListSessions(page_size=200)) == "done":
                statuses = [each.status for each in (await listing).sessions]
                finished = statuses.count(pb.SESSION_STATUS_FINISHED)
                if pb.SESSION_STATUS_RUNNING not in statuses:
                    return f"crashes: {crashes}; turns finished: {finished}", finished == 200


async def full_disk(site: Site) -> tuple[str, bool]:
    """Files that can grow no more, and then a delete"""
    abuser, most = site.caller("abuser"), 40_000_000
    resource.prlimit(site.server.pid, resource.RLIMIT_FSIZE, (most, most))
    for index in range(1000):
        turn = abuser.turn(f"{index} " * 100_000, f"s{index}", "roomy")
        try:
            if await asyncio.wait_for(outcome(turn), 5) != "done":
                break
        except TimeoutError:
            break
    deletes = [await outcome(abuser.DeleteSession(session_id=f"s{n}")) for n in range(20)]
    after = await outcome(site.caller("bystander").turn(agent="small"))
    return f"deletes: {tally(deletes)}; next turn: {after}", {*deletes, after} == {"done"}


async def _damage(site: Site, spoil: Callable[[bytearray, int], None]) -> tuple[str, bool]:
    abuser = site.caller("abuser")
    for index in range(40):
        await abuser.turn(f"<{index}> " + "word " * 400, f"s{index}")
    await site.stop()
    with contextlib.closing(sqlite3.connect(site.server.store)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    data = bytearray(site.server.store.read_bytes())
    spoil(data, data.index(b"<20> word"))
    site.server.store.write_bytes(data)
    verify = await site.rig.spawn([sys.executable, "-m", "sojourn_server", "store", "verify"])
    found = await verify.wait() != 0
    await site.start()
    abuser = site.caller("abuser")
    listing = await outcome(abuser.ListSessions())
    delete = await outcome(abuser.DeleteSession(session_id="s20"))
    after = await outcome(site.caller("bystander").turn(agent="small"))
    got = f"`verify` {'finds' if found else 'misses'} it; listing: {listing}; delete: {delete}"
    return got, found and {listing, delete, after} == {"done"}


async def changed_byte(site: Site) -> tuple[str, bool]:
    """One changed byte in the store"""
    return await _damage(site, lambda data, at: data.__setitem__(at + 1, ord("9")))


async def zeroed_page(site: Site) -> tuple[str, bool]:
    """One zeroed page in the store"""

    def zero(data: bytearray, at: int) -> None:
        data[at - at % _PAGE : at - at % _PAGE + _PAGE] = bytes(_PAGE)

    return await _damage(site, zero)


MISHAPS: dict[str, Mishap] = {
    each.__name__: each for each in (crashing_tool, full_disk, changed_byte, zeroed_page)
}


async def survive(name: str) -> Finding:
    async with Site.open() as site:
        got, well = await (mishap := MISHAPS[name])(site)
        return Finding(
            str(mishap.__doc__), got, site.peak_mib, None, [] if well else ["work was lost"]
        )
