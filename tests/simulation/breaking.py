"""Runs the simulation on a core that is broken on purpose."""

import itertools
import re

import pytest

from tests.simulation.world import World, seeds_of


def each_case(*tables):
    """A table lists by kind of run: an owner, its member's name, a stand-in, and the complaint."""
    return pytest.mark.parametrize(
        ("kind", "owner", "name", "broken", "complaint"),
        [(kind, *case) for table in tables for kind, cases in table.items() for case in cases],
        ids=lambda value: value if isinstance(value, str) else "",
    )


def swap(monkeypatch, owner, name, broken):
    (monkeypatch.setitem if isinstance(owner, dict) else monkeypatch.setattr)(owner, name, broken)


def expect(kind, complaint, world=World, seeds=500):
    for seed in itertools.islice(seeds_of(kind), seeds):
        try:
            world(seed).run()
        except Exception as failure:  # another promise may be the first to break
            assert f"SIMULATION_SEED={seed}" in failure.__notes__[-1]
            if isinstance(failure, AssertionError) and re.match(f".*({complaint})", str(failure)):
                return
    pytest.fail("no run made the complaint")
