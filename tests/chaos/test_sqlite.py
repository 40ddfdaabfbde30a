from tests.chaos.run import Chaos


async def test_the_promises_hold_through_kills_freezes_and_cuts(tmp_path):
    chaos = Chaos(tmp_path)
    assert await chaos.run(chaos.schedule(kills=3)) == []
    assert chaos.figures["retries"] and chaos.figures["tool runs"]


async def test_the_checker_catches_a_server_without_deduplication(tmp_path):
    problems = await Chaos(tmp_path, without="deduplication").run(["cut_clients"] * 5)
    assert any(problem.startswith("doubled") for problem in problems)
