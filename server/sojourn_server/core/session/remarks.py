"""What people say about a session: its annotations, and feedback on its turns.

No decision reads a remark, and no tool, guard or model is given one.
"""

from collections.abc import Iterable, Mapping

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.core.bounds import bound
from sojourn_server.core.commands import Starts, check_storage, command
from sojourn_server.core.draft import Draft
from sojourn_server.core.redaction.content import REDACTED
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.text import quoted

MAX_ANNOTATIONS = 64
MAX_ANNOTATION_BYTES = 16 * 1024


def check_annotations(annotations: Mapping[str, str]) -> None:
    if len(annotations) > MAX_ANNOTATIONS:
        raise invalid("annotations", f"would have more than {MAX_ANNOTATIONS} keys")
    _check_keys(annotations)
    # A stand-in may be longer than the value that it took the place of.
    values = (value for value in annotations.values() if value != REDACTED)
    if sum(len(text.encode()) for text in (*annotations, *values)) > MAX_ANNOTATION_BYTES:
        raise invalid("annotations", "would be larger than 16 KiB in all")


def _check_keys(keys: Iterable[str]) -> None:
    for key in keys:
        checks.check_name("an annotation's key", key)


def _check_change(values: Mapping[str, str], removed: list[str]) -> None:
    check_annotations(values)
    if len(removed) > MAX_ANNOTATIONS:
        raise invalid("annotate.remove", f"has more than {MAX_ANNOTATIONS} keys")
    _check_keys(removed)
    for key in (key for key in removed if key in values):
        raise invalid("annotate", f"both sets and removes {quoted(key)}")


@command("chat", "configure", "user", starts=Starts.NOTHING)
def annotate(draft: Draft, body: pb.AnnotateCommand) -> None:
    check_storage(draft, draft.actor)
    # The bound checks this too, but only after the fold has copied whatever was sent.
    _check_change(body.values, body.remove[: MAX_ANNOTATIONS + 1])
    draft.emit(pb.Annotated(values=body.values, removed=body.remove), turn=0)


@command("chat", "user", starts=Starts.NOTHING)
def feedback(draft: Draft, body: pb.FeedbackCommand) -> None:
    check_storage(draft, draft.actor)
    given = pb.FeedbackGiven(turn=body.turn, rating=body.rating, comment=body.comment)
    given.by_user = draft.actor.is_end_user
    draft.emit(given, turn=0)


@bound
def session_created(state: State, body: pb.SessionCreated) -> None:
    check_annotations(body.annotations)


@bound
def annotated(state: State, body: pb.Annotated) -> None:
    _check_change(body.values, body.removed[: MAX_ANNOTATIONS + 1])
    check_annotations(state.annotations)


@bound
def feedback_given(state: State, body: pb.FeedbackGiven) -> None:
    if not body.turn:
        raise invalid("feedback.turn", "is required")
    if body.turn > state.turn_count:
        raise Fault(Code.NOT_FOUND, "TURN_NOT_FOUND", f"the session has no turn {body.turn}")
    if body.rating not in pb.Rating.values():
        raise invalid("feedback.rating", "is not one that this server knows")
    checks.check_reason("feedback.comment", body.comment)
