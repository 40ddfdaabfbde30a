from tests.chaos.run import Chaos


async def test_the_promises_hold_through_kills_freezes_and_cuts(tmp_path):
    chaos = Chaos(tmp_path)
    assert await chaos.run(chaos.schedule(kills=3)) == []
    assert chaos.figures["retries"] and chaos.figures["runs in workers"]


async def test_reloads_lose_nothing_and_drop_no_stream(tmp_path):
    chaos = Chaos(tmp_path, calm=True)
    assert await chaos.run(chaos.schedule(kills=0, reloads=12)) == []
    assert chaos.figures["reload"] == 12 and chaos.figures["runs in workers"]


async def test_the_checker_catches_a_reload_that_ends_streams(tmp_path):
    problems = await Chaos(tmp_path, calm=True, without="continuity").run(["reload"] * 2)
    assert any(problem.startswith("dropped") for problem in problems)


async def test_the_checker_catches_a_server_without_deduplication(tmp_path):
    problems = await Chaos(tmp_path, without="deduplication").run(["cut_clients"] * 5)
    assert any(problem.startswith("doubled") for problem in problems)


async def test_the_checker_catches_a_worker_that_forgets_what_it_has_begun(tmp_path):
    problems = await Chaos(tmp_path, without="tickets").run(["cut_worker"] * 25)
    assert any(problem.startswith("repeated") for problem in problems)


async def test_the_checker_catches_a_server_that_counts_only_finished_calls(tmp_path):
    problems = await Chaos(tmp_path, without="estimates").run(["kill"] * 8)
    assert any(problem.startswith("miscounted") for problem in problems)
