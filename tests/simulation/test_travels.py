"""Each step and item has its effect at most once, through maps, skips, retries and moves."""

import itertools

from sojourn import v1 as pb
from tests.simulation.travels import KIND, Travels
from tests.simulation.world import seeds_of

_SEEDS, _MOST_SEEDS = 20, 100
WANTED = {
    *("map_opened", "a skip", "a retry of a step", "a retry of a map"),
    *("a step's call runs again", "an item's call", "an imported child"),
}


def after_a_move(trace):
    for entry in itertools.dropwhile(lambda each: each != "a moved tree", trace):
        if isinstance(entry, str):
            yield entry
        elif isinstance(entry, pb.Event):
            yield entry.WhichOneof("kind")
            if entry.step_finished.skip_reason:
                yield "a skip"
            if entry.attempt_opened.call.id and "." in entry.attempt_opened.step:
                yield "an item's call"


def test_a_workflow_that_travels_repeats_nothing():
    never_reached = set(WANTED)
    for count, seed in enumerate(itertools.islice(seeds_of(KIND), _MOST_SEEDS)):
        if count >= _SEEDS and not never_reached:
            break
        (world := Travels(seed)).run()
        never_reached.difference_update(after_a_move(world.trace))
    assert not never_reached
