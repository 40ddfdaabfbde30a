import pytest

from tests.chaos.run import Chaos

pytestmark = pytest.mark.timeout(600)


async def test_the_promises_hold_through_kills_freezes_cuts_and_database_restarts(tmp_path):
    chaos = Chaos(tmp_path, postgres=True)
    assert await chaos.run(chaos.schedule(kills=6)) == []
    assert chaos.figures["retries"] and chaos.figures["runs in workers"]


async def test_nodes_on_different_configs_lose_nothing_and_drop_no_stream(tmp_path):
    chaos = Chaos(tmp_path, postgres=True, calm=True)
    assert await chaos.run(chaos.schedule(kills=0, reloads=12)) == []


async def test_the_checker_catches_nodes_without_fencing(tmp_path):
    problems = await Chaos(tmp_path, postgres=True, without="fencing").run(["freeze"] * 4)
    assert {"lost", "diverged"} & {problem.partition(":")[0] for problem in problems}
