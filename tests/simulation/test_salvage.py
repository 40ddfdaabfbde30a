"""A transition that raises for an event already on disk does not cost the session."""

import functools
import os
import random

import pytest

from sojourn_server.core import fold
from sojourn_server.core.proof import Proof
from tests.simulation import calm
from tests.simulation.checkers.boundary import Containment
from tests.simulation.checkers.requests import Requests
from tests.simulation.injection import Injected, Injection, intercepted
from tests.simulation.world import World

ROUNDS = int(os.environ.get("INJECTION_ROUNDS", 1)) * 2
_MOST_SEEDS = 900
# The simulation redacts only copies of journals, so no session of its own stores these events.
KINDS = sorted(fold.TRANSITIONS.keys() - {"message_redacted", "summaries_undone"})


def stormed(seed):
    (world := World(seed, Injection())).storm()
    return world


@functools.cache
def seeds_by_kind():
    found = {kind: [] for kind in KINDS}
    for seed in range(_MOST_SEEDS):
        events = (event for session in stormed(seed).stored() for event in session.disk.events)
        for kind in {event.WhichOneof("kind") for event in events}:
            found[kind].append(seed)
        if all(len(seeds) >= ROUNDS for seeds in found.values()):
            break
    return found


@pytest.mark.parametrize("attempt", range(ROUNDS))
@pytest.mark.parametrize("kind", KINDS)
def test_a_session_outlives_a_stored_event_that_cannot_be_folded(kind, attempt):
    seeds = seeds_by_kind()[kind]
    assert seeds, f"no seed emits {kind}: add an action in tests/simulation/clients.py"
    world = stormed(seeds[attempt % len(seeds)])
    chance = random.Random(f"{kind} {attempt}")
    stored = [(s, e) for s in world.stored() for e in s.disk.events if e.HasField(kind)]
    (victim, unsound), after = chance.choice(stored), attempt % 2

    def broken(real, state, event, body):
        if event is not unsound or after:
            real(state, event, body)
        if event is unsound:
            raise Injected(kind)

    at_work = set(victim.disk.load().children)
    # The bug stays for good, and there is no snapshot to hide it. So every restart meets it.
    victim.disk.snapshot, written = None, len(victim.disk.events)
    # Its work is dropped when it next wakes, so the restart is made to wake it.
    victim.disk.listing = victim.disk.listing._replace(needs_server=True)
    victim.checkers.keep_only(Containment, Requests)
    victim.checkers[Containment].expects_a_salvage = True
    with intercepted(fold.TRANSITIONS[kind], broken), world.traced():
        calm.heal(world, twice=True)
        proof = Proof()
        for event in victim.disk.events:
            proof.take(event)
    assert proof.salvaged and not proof.unexcused, "it could not be imported or verified"
    assert proof.state == victim.state
    told = (event.order_given.order for event in victim.disk.events[written:])
    assert at_work <= {order.child_session_id for order in told if order.cancel}
    faults = [event for event in victim.disk.events[written:] if event.session_faulted.dropped]
    assert len(faults) == 1
    queued = [event.turn for event in victim.disk.events if event.HasField("turn_queued")]
    ended = [event.turn for event in victim.disk.events if event.HasField("turn_finished")]
    assert sorted(ended) == queued == sorted(set(queued))
