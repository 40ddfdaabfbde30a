"""The workloads of `make bench` run on a real server, and refuse a contender that skips work."""

import sys

import pytest

from benchmarks.compare import workloads
from benchmarks.compare.contenders import Sojourn
from benchmarks.compare.measure import measure
from benchmarks.compare.report import LABELS
from benchmarks.rig import Rig

SCALE = 0.005


@pytest.mark.timeout(600)
async def test_sojourn_passes_the_checks_of_every_workload() -> None:
    results = await measure("sojourn", list(workloads.WORKLOADS), [sys.executable], SCALE)
    assert {figure for result in results for figure in result} == set(LABELS)


class Caching(Sojourn):
    """Answers a message that it has seen before without asking the model."""

    answer: tuple[str, float] | None = None

    async def turn(self, session: str, text: str) -> tuple[str, float]:
        self.answer = self.answer or await super().turn(session, text)
        return self.answer


class Forgetful(Sojourn):
    """Begins a new session for each turn."""

    async def turn(self, session: str, text: str) -> tuple[str, float]:
        if session in self._streams:
            await self.leave(session)
        self._streams[session] = await self._attach("")
        return await super().turn(session, text)


@pytest.mark.parametrize(
    ("kind", "complaint"),
    [(Caching, "got 2 requests, where the work takes 20"), (Forgetful, "did not get every result")],
)
async def test_a_contender_that_skips_work_gets_no_figure(
    kind: type[Sojourn], complaint: str
) -> None:
    async with Rig.open() as rig:
        contender = kind(rig, 0, [sys.executable])
        contender.scale = SCALE
        await contender.start()
        with pytest.raises(AssertionError, match=complaint):
            await workloads.tool(contender)
