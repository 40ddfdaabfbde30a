"""Checks the contexts that an export's rewinds restore. The fold knows only their positions."""

from array import array
from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.core.calls.state import reply_of
from sojourn_server.core.context.messages import message_of
from sojourn_server.core.state import State

_NO_MESSAGE, _INPUT = 0, 1


class Soundness:
    """It is given each event of a journal, with the state that follows."""

    def __init__(self) -> None:
        # A reply's shape is 2 more than its calls, and a result's is its reply's position, negated.
        self._shapes = array("q", [_NO_MESSAGE])
        self._was_in_context = bytearray(1)
        self._withdrawn: set[int] = set()

    def problem_with(self, event: pb.Event, state: State) -> str | None:
        kind, context = event.WhichOneof("kind"), state.context
        self._shapes.append(_shape(event, kind))
        self._was_in_context.append(kind in ("context_compacted", "turns_rewound"))
        if kind == "content_withdrawn":
            self._withdrawn.update(event.content_withdrawn.seqs)
        elif kind == "turns_rewound" and event.turns_rewound.HasField("context"):
            return None if state.unsound else self._restored(event.turns_rewound.context, state)
        for seq in reversed(context.seqs):
            if self._was_in_context[seq]:
                break
            self._was_in_context[seq] = True
        return None

    def _restored(self, restored: pb.RestoredContext, state: State) -> str | None:
        context, shapes = state.context, self._shapes
        if not all(self._was_in_context[seq] and shapes[seq] for seq in restored.seqs):
            return "restores what the model was never given"
        if any(shapes[each.seq] != _INPUT for each in restored.unseen):
            return "leaves the model a message that is no user's"
        if not self._withdrawn.intersection(context.seqs) <= set(context.shortened):
            return "restores what was withdrawn"
        if not self._is_paired(context.seqs, set(context.carried)):
            return "parts a call from its result"
        return None

    def _is_paired(self, seqs: Sequence[int], carried: set[int]) -> bool:
        reply = owed = 0
        for seq in seqs:
            shape = self._shapes[seq]
            if shape < 0 and seq not in carried:
                if -shape != reply or not owed:
                    return False
                owed -= 1
            elif owed:
                return False
            elif seq not in carried:
                reply, owed = seq, max(0, shape - 2)
        return not owed


def _shape(event: pb.Event, kind: str | None) -> int:
    match kind:
        case "assistant_message":
            return 2 + len(event.assistant_message.tool_calls)
        case "tool_finished" | "call_deferred":
            return -reply_of(getattr(event, kind).result.call_id)
    return _NO_MESSAGE if message_of(event) is None else _INPUT
