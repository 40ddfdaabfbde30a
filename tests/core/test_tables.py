"""The core's four tables cover the schema exactly."""

import sys
from unittest import mock

from sojourn import v1 as pb
from sojourn_server.core import fold, machine  # noqa: F401
from sojourn_server.core.bounds import BOUNDS
from sojourn_server.core.commands import COMMANDS
from sojourn_server.core.effects import EFFECTS, Effect
from sojourn_server.core.waits import WAITS
from sojourn_server.effects.runners import runners


def kinds_of(message):
    return {field.name: field for field in message.DESCRIPTOR.oneofs_by_name["kind"].fields}


def test_every_command_has_a_decision():
    assert COMMANDS.keys() == kinds_of(pb.Command).keys()


def test_every_event_has_a_transition():
    assert fold.TRANSITIONS.keys() == kinds_of(pb.Event).keys()


def test_every_bound_is_named_after_an_event():
    assert BOUNDS and BOUNDS.keys() <= kinds_of(pb.Event).keys()


def test_every_wait_has_an_entry():
    assert WAITS.keys() == kinds_of(pb.Wait).keys()


def test_exactly_the_events_that_begin_an_effect_have_an_entry():
    """The schema does not mark them, so this follows each transition's calls in its module."""

    def begins(function):
        names = set(function.__code__.co_names)
        helpers = [function.__globals__.get(name) for name in names if name.startswith("_")]
        return bool(names & {"begin_effect", "begin_lasting_effect"}) or any(
            begins(helper) for helper in helpers if hasattr(helper, "__code__")
        )

    # These two only let the next `order_given` in an outbox begin.
    passing_on = {"order_delivered", "child_reported"}
    beginning = {kind for kind, transition in fold.TRANSITIONS.items() if begins(transition)}
    assert EFFECTS.keys() == beginning - passing_on


def test_every_effect_has_a_runner():
    # A dataclass with slots leaves its first version behind, which its module no longer names.
    effects = {getattr(sys.modules[c.__module__], c.__name__) for c in Effect.__subclasses__()}
    assert runners(*[mock.sentinel.collaborator] * 2).keys() == effects


def test_a_command_has_a_wait_id_exactly_when_it_answers_a_wait():
    fields = kinds_of(pb.Command)
    naming = {name for name in fields if "wait_id" in fields[name].message_type.fields_by_name}
    assert {name for name, kind in COMMANDS.items() if kind.answers} == naming


def test_commands_answer_exactly_the_waits_that_a_client_may_end():
    answered = {name for kind in COMMANDS.values() for name in kind.answers}
    assert answered == {name for name, kind in WAITS.items() if kind.scope}
