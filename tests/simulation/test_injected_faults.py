"""A bug in any one decision costs no session: each in turn is made to raise in a simulated run.

`checkers.DESPITE_BUGS` judges the storm. In the calm the bug is gone, and each session must
complete a message, and another after a restart. INJECTION_ROUNDS=20 tries more runs.
"""

import contextlib
import functools
import os
import random

import pytest

from tests.simulation.decisions import DECISIONS
from tests.simulation.injection import Injection, intercepted
from tests.simulation.world import World

ROUNDS = int(os.environ.get("INJECTION_ROUNDS", 1))
_MOST_SEEDS = 900
_ACTIONS_AFTERWARDS = {False: 5, True: 25}  # by whether the bug persists

NEVER_REACHED = {
    **dict.fromkeys(
        [f"session.history.{name}" for name in ("BringIn.decide", "_begin_turn", "_reply")],
        "it runs before the session exists, and a failure leaves none",
    ),
    **dict.fromkeys(
        [f"redaction.record.{name}" for name in ("Redact.decide", "message_redacted")],
        "It is tried on a copy. In a server, a failure stores nothing and fails the call.",
    ),
    "billing.note_late": "Only a probe that sessions share outlives its effect.",
    "input.Input.decide": "It is abstract.",
    "input.Later.answer": "It is abstract.",
    "inputs.PreviewRequest.decide": "Only `rehearse` takes it, on a machine that is thrown away.",
    "turn.replies.preview": "Only a PreviewRequest calls it.",
    "faults.contain": "It only runs once another decision has raised.",
    "faults.drop_work": "It only runs once another decision has raised.",
}
# Nothing stands behind these, so `Machine.decide` raises, and the driver fails the whole round.
# The journal must stay sound all the same, and the session must work once the bug is gone.
THE_BOUNDARY = {
    *("faults.attempt", "faults.repeat", "session.budgets.charges", "session.budgets._cost"),
    *("machine._wake", "machine.Machine._answer", "machine.Machine._close_draft"),
    "machine.Machine._meet_config",
}
# `drop_work` is the last resort and must emit these events, so it cannot outlast a bug in them.
THE_LAST_RESORT = {"faults.session_faulted", "loops.fold.loop_finished", "turn.fold.turn_finished"}


@functools.cache
def reached():
    """By decision: some seeds whose storms reach it, each with the actions that do."""
    found = {name: {} for name in DECISIONS}

    def note(name, real, *args, **kwargs):
        if world.injection.applies():
            found[name].setdefault(world.seed, []).append(world.actions_taken)
        return real(*args, **kwargs)

    for seed in range(_MOST_SEEDS):
        wanted = {name for name, seeds in found.items() if len(seeds) < ROUNDS}
        if wanted <= NEVER_REACHED.keys():
            break
        with contextlib.ExitStack() as stack:
            for name in wanted:
                stack.enter_context(intercepted(DECISIONS[name], functools.partial(note, name)))
            (world := World(seed, Injection())).storm()
    return found


def test_every_decision_is_reached():
    assert {name for name, seeds in reached().items() if not seeds} == NEVER_REACHED.keys()


@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistently"])
@pytest.mark.parametrize("name", [name for name in DECISIONS if name not in NEVER_REACHED])
def test_sessions_survive_a_decision_that_raises(name, persistent):
    assert reached()[name], "no run reaches it: add an action in tests/simulation/clients.py"
    may_escape = name in THE_BOUNDARY or (persistent and name in THE_LAST_RESORT)
    for seed, actions in reached()[name].items():
        chance = random.Random(f"{name} {seed}")
        # Of a decision's two tests, one raises before the real function and the other after it.
        after = (chance.random() < 0.5) == persistent
        action = actions[0] if persistent else chance.choice(actions)
        injection = Injection(
            persistent=persistent, after=after, may_escape=may_escape, start=action
        )
        with intercepted(DECISIONS[name], injection.call):
            World(seed, injection).run(action + _ACTIONS_AFTERWARDS[persistent])
        assert injection.count, "the run did not reach it"
