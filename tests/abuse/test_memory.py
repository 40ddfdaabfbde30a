"""The pools and the caches, by themselves."""

import asyncio
import random

from sojourn_server.caches import CACHE_BYTES, sized_cache
from sojourn_server.memory import MIB, SMALL, Pool


def shared_pool(limits=None):
    return Pool(100 * MIB, lambda tenant: (limits or {}).get(tenant, 0), shared=True)


async def test_one_tenant_stops_at_four_fifths_and_leaves_room_for_another():
    pool = shared_pool()
    while await pool.claim("a").take(MIB, 0):
        pass
    assert pool.held("a") == 80 * MIB
    assert await pool.claim("a").take(SMALL, 0)
    assert await pool.claim("b").take(10 * MIB, 0)


async def test_what_a_tenant_holds_beyond_its_share_takes_no_room_from_others():
    pool = shared_pool()
    pool.claim("a").set(500 * MIB)
    assert pool.is_overrun("a")
    assert await pool.claim("b").take(10 * MIB, 0)


async def test_work_goes_alone_where_nothing_else_would_free_its_room():
    pool = shared_pool()
    pool.claim("a").set(500 * MIB)
    first, second = pool.claim("a"), pool.claim("a")
    assert await first.take(MIB)
    waiting = asyncio.create_task(second.take(MIB))
    assert not await pool.claim("a").take(MIB, 0.01)
    assert not waiting.done()
    first.set(0)
    assert await waiting


async def test_a_claim_that_fits_passes_one_that_waits():
    pool = shared_pool()
    assert await pool.claim("a").take(50 * MIB)
    waiting = asyncio.create_task(pool.claim("a").take(50 * MIB))
    await asyncio.sleep(0)
    assert await pool.claim("a").take(MIB, 0)
    assert waiting.cancel()


async def test_a_tenant_beyond_its_own_limit_makes_no_other_shed():
    pool, asked = shared_pool({"a": MIB}), []
    pool.shed = lambda *arguments: asked.append(arguments)
    pool.claim("a").set(2 * MIB)
    pool.relieve("a")
    await asyncio.sleep(0)
    assert asked == [("a", False)]


async def test_random_claims_and_cancels_all_end_and_leave_nothing():
    pool, chance = shared_pool({"c": 5 * MIB}), random.Random(1)

    async def work(tenant):
        with pool.claim(tenant) as claim:
            for _ in range(3):
                await claim.take(chance.choice([1, MIB, 30 * MIB, 900 * MIB]))
                await asyncio.sleep(0)

    tasks = [asyncio.create_task(work(chance.choice("abc"))) for _ in range(300)]
    for task in chance.sample(tasks, 100):
        await asyncio.sleep(0)
        task.cancel()
    _, pending = await asyncio.wait(tasks, timeout=30)
    assert not pending
    assert all(task.cancelled() or not task.exception() for task in tasks)
    assert pool.used == 0


def test_a_cache_forgets_by_bytes_what_was_used_longest_ago():
    made = []
    cached = sized_cache(lambda _: CACHE_BYTES * 2 // 5)(made.append)
    for text in "abacab":
        cached(text)
    assert made == ["a", "b", "c", "b"]
