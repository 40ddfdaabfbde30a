"""A poisoned session does not go from node to node, whether or not they share a machine."""

import asyncio

import pytest

from tests.abuse.supervision import Farm

pytestmark = pytest.mark.timeout(240)


async def test_nodes_of_one_machine_read_the_dead_ones_recording(store, tmp_path):
    async with Farm(tmp_path, store=store, nodes=2) as farm:
        await farm.add_bystanders()
        await farm.begin("bad", "sync segfault")
        assert "the tool crashed the server" in (await farm.result("bad")).text
        await farm.assert_bystanders_finish()
        assert farm.crashes == 1


async def test_with_no_recording_the_store_shows_what_was_running(store, tmp_path):
    async with Farm(tmp_path, store=store, nodes=2, apart=True) as farm:
        await farm.begin("reply", "slow")
        await farm.happened("reply", "reply_started")
        await farm.begin("bad", "sync segfault")
        # From the third crash on the two take turns, so the reply must be able to end.
        await farm.until(lambda: asyncio.sleep(0), lambda _: farm.crashes >= 3)
        farm.gate.open()
        assert "the tool crashed the server" in (await farm.result("bad")).text
        assert (await farm.result("reply")).text == "Slow reply."


async def test_with_no_recording_a_journal_that_crashes_its_reader_is_found(store, tmp_path):
    async with Farm(tmp_path, store=store, nodes=2, apart=True) as farm:
        await farm.begin("bad", "loading: segfault slow")
        await farm.happened("bad", "reply_started")
        (farm.folder / "armed").touch()
        farm.kill()
        await farm.logged("in its loading")
        assert farm.crashes == 2
