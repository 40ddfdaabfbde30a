"""A crowd of turns leaves the collector no long walk, and no garbage for good."""

import asyncio
import gc
import weakref

import pytest

from sojourn_server import background, collector
from tests.harness import until


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def _only_on_request():
    thresholds = gc.get_threshold()
    gc.disable()
    yield
    gc.enable()
    gc.set_threshold(*thresholds)


async def test_young_objects_are_collected_in_a_crowd_although_python_would_not(monkeypatch):
    monkeypatch.setattr(collector, "_WORK_BETWEEN", 0)
    async with background.running(collector.keep_young_few):
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        crowd = [[] for _ in range(2 * collector._CROWD_BLOCKS)]
        garbage = weakref.ref(Cycle())
        await until(lambda: garbage() is None)
    assert len(gc.get_objects(0)) < len(crowd) // 100


def test_garbage_that_has_grown_old_goes_although_the_crowd_stays():
    garbage = weakref.ref(cycle := Cycle())
    collector.look(is_crowded=True)
    del cycle
    for _ in range(collector._FULL_IN_CROWD_AFTER):
        collector.look(is_crowded=True)
    assert garbage() is None
