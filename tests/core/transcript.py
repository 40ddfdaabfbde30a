"""Writes a round as the lines that a scenario file shows."""

import copy
import re
import textwrap

from google.protobuf import text_format

from sojourn import v1 as pb
from sojourn_server.errors import Fault

# These would bury what a scenario is about. An agent is shown by its name alone, and a
# finish reason only where it is not STOP.
_LEFT_OUT = {"definition", "pins", "final", "restrictions", "journal_mark", "agent_revision"}


class Names:
    """A child's id is a hash, so scenarios call the children child1, child2 and so on."""

    def __init__(self):
        self._names = {}

    def shorten(self, text):
        def name(found):
            return self._names.setdefault(found[0], f"child{len(self._names) + 1}")

        return re.sub("child-[0-9a-f]{24}", name, text)

    def expand(self, text):
        for child_id, name in self._names.items():
            text = text.replace(name, child_id)
        return text


def lines(decided):
    for event in decided.events:
        kind, turn = event.WhichOneof("kind"), f" (turn {event.turn})" if event.turn else ""
        yield f"{event.seq} {kind}{turn} {_text(getattr(event, kind))}"
    for bug in decided.bugs:
        yield f"bug {bug!r}"
    for _, answer in decided.answers:
        if isinstance(answer, Fault):
            yield f"refused {answer.reason}: {answer.message}"
        elif isinstance(answer, pb.Ack):
            yield f"ack {_text(answer)}"
        elif isinstance(answer, pb.WaitEnded):
            yield f"the tool hears {_text(answer)}"
        elif isinstance(answer, list):
            yield from (f"the worker is given {call.ticket}" for call in answer)
    for wait_id, (_, call) in decided.worker_calls.items():
        held = call and (f"held by {call.worker_id}" if call.worker_id else "free")
        yield f"for workers, {wait_id} is {held or 'gone'}"
    yield from (f"stop {began}" for began in decided.stop)
    for began, effect in decided.start.items():
        seen = f" of events {effect.selection.seqs}" if hasattr(effect, "selection") else ""
        yield f"start {began} {type(effect).__name__}{seen}"


def wrapped(line):
    indents = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    return textwrap.wrap(line, 100, break_on_hyphens=False, **indents)


def _text(message):
    _prune(message := copy.deepcopy(message))
    return text_format.MessageToString(message, as_one_line=True, as_utf8=True)


def _prune(message):
    for field, value in message.ListFields():
        usual = field.name == "finish_reason" and value == pb.FINISH_REASON_STOP
        if usual or field.name in _LEFT_OUT:
            message.ClearField(field.name)
        elif isinstance(value, pb.AgentSpec):
            value.CopyFrom(pb.AgentSpec(name=value.name))
        elif hasattr(value, "ListFields"):
            _prune(value)
            if not value.ByteSize():
                message.ClearField(field.name)
