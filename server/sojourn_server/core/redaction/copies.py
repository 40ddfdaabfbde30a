"""Follows a message through the journal, to every event into which the server copied it."""

from typing import Any

from sojourn import v1 as pb
from sojourn_server.core.calls import doubt
from sojourn_server.core.calls.state import call_of
from sojourn_server.core.redaction import content
from sojourn_server.core.redaction.outputs import Outputs
from sojourn_server.core.redaction.tasks import Tasks
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, invalid


def wait_began(target: pb.Event) -> int:
    """For the end of one of the session's own waits, the position of its start. Otherwise 0."""
    number = target.wait_ended.wait_id.removeprefix("wait_")
    return int(number) if number.isascii() and number.isdigit() and len(number) < 19 else 0


def check_holds_message(target: pb.Event) -> None:
    is_bare = target.HasField("session_created") and not target.session_created.annotations
    if is_bare or not any(content.parts_of(target)):
        raise invalid("seq", f"names a {target.WhichOneof('kind')}, which holds no message")


def check_at_rest(state: State) -> None:
    """A model that has been sent the message would bring it back with its reply."""
    if state.effects:
        need = "the session is running: let it come to rest, or cancel its work"
        raise Fault(Code.FAILED_PRECONDITION, "SESSION_BUSY", need)


class Copies:
    """It is shown every event in order, and blanks those that hold the message.

    The fold compares a call or a signal with its earlier copies. So these are blanked by what they
    are, everywhere or nowhere, and never because of the event that they lie in.
    """

    def __init__(self, target: pb.Event, wait: pb.Wait, present: State) -> None:
        """`wait` is the one that the target ends, if any. `present` is the newest state."""
        self.texts: set[str] = set()
        self.files: list[pb.Attachment] = []
        self.blanked: set[int] = set()
        self._target = target
        self._present = present
        self._loop = _loop_of(target)
        self._turns = {target.turn}
        """The message's turn, and those that sent it again or retried it."""
        self._original = target.turn_queued.copy_of or target.seq
        self._calls: set[str] = set()
        self._marks: dict[str, str] = {}
        """The marks of the calls that go, each with the name of its tool."""
        self._results: set[str] = set()
        self._signals: list[pb.Signal] = []
        self._waits: dict[str, str] = {}
        """By each wait whose end is a copy, the call that it is about."""
        self._children: set[str] = set()
        self._outputs, self._tasks = Outputs(), Tasks()
        for part, shown in content.parts_of(target):
            self._seed(part, shown=shown)
        if call_id := call_of(wait).id if wait.id else "":
            self._results.add(call_id)
            self._calls.update([call_id] if target.wait_ended.arguments_json else ())
        self._blob_ids = {file.blob_id for file in self.files}
        opens = target.HasField("turn_queued") or target.HasField("workflow_opened")
        flow = present.workflow
        self.is_in_origin = bool(opens and flow and flow.first_turn == target.turn)
        """Whether the request that created the session held the message."""

    def _seed(self, part: Any, *, shown: bool) -> None:
        self.texts.update(content.texts_of(part))
        self.files += getattr(part, "attachments", ())
        if isinstance(part, pb.ToolCall):
            self.texts.update(content.strings_in(part.arguments_json))
            if not shown and not self._target.HasField("reply_held"):
                self._calls.add(part.id)
        elif isinstance(part, pb.ToolResult | pb.Input) and part.call_id:
            self._results.add(part.call_id)
        elif isinstance(part, pb.AnswerGiven):
            # The result of a step's call has such a text without its quotes.
            self.texts.update(content.strings_in(f'{{"answer": {part.answer_json}}}'))
        elif isinstance(part, pb.AttemptClosed) and part.failed:
            # It has a verdict's feedback after some words of its own.
            self.texts.update({part.feedback.partition(": ")[2]} - {"", content.REDACTED})
        elif isinstance(part, pb.Signal):
            self._signals.append(part)
            # An iteration's message is its loop's, with the signal after it.
            said = self._target.turn_queued.input.text.partition(f"\n\n[Signal {part.key}]")[0]
            self.texts.update({said} - {"", content.REDACTED})

    def check_not_needed(self, state: State) -> None:
        """Work that lost its message half-way would go on with other words than were meant."""
        self._check_ended(target := self._target)
        untold = (turn.outcome.call_id for turn in state.queue if turn.outcome)
        if self._loop in state.loops:
            need = f"loop {self._loop} still needs the message: stop it"
        elif target.order_given.order.HasField("steer") and state.runs_workflow:
            need = "the workflow still needs the steer: let it end, or cancel it"
        elif any(map(state.has_call, self._calls | self._results)) or self._is_open(target):
            need = "a background call still needs the message: let it end, or cancel it"
        elif not self._calls.isdisjoint(untold):
            # Until then, only its arguments tell a repeat of the call from another.
            need = "the model has yet to be told how the call ended: let that turn run"
        else:
            check_at_rest(state)
            return
        raise Fault(Code.FAILED_PRECONDITION, "SESSION_BUSY", need)

    def _check_ended(self, event: pb.Event) -> None:
        for turn in self._present.open_turns:
            if event.turn == turn.number or event.seq == turn.seq:
                need = f"turn {turn.number} still needs the message: let it end, or cancel it"
                raise Fault(Code.FAILED_PRECONDITION, "SESSION_BUSY", need)

    def _is_open(self, event: pb.Event) -> bool:
        state = self._present
        return _loop_of(event) in state.loops or state.shown_wait(_wait_of(event).id) is not None

    def blank(self, event: pb.Event, before: State) -> bool:
        """Says whether the event has changed. `before` is the fold of the rewritten events."""
        parts, retry_of = list(content.parts_of(event)), event.turn_queued.retry_of
        is_sent_again = self._original in (event.seq, event.turn_queued.copy_of)
        if is_sent_again or (retry_of and retry_of in self._turns):
            self._turns.add(event.turn)
            self._check_ended(event)
        is_near = not event.turn or event.turn in self._turns
        self._follow(event, before, is_near=is_near)
        whole = is_sent_again or self._tasks.are_in(event) or self._follows_from(event, before)
        if not whole and is_near and not self._is_open(event):
            whole = any(self._repeats(part, event) for part, _ in parts)
        if whole and (wait := _wait_of(event)).id:
            self._waits[wait.id] = "" if wait.child_session_id else call_of(wait).id
        changed = False
        if self._waits.get(event.wait_ended.wait_id) in self._calls:
            changed = content.blank_edit(event.wait_ended)
        for part, shown in parts:
            if isinstance(part, pb.ToolCall) and not shown:
                is_held = event.HasField("reply_held") and is_near
                goes = part.arguments_json in self.texts if is_held else part.id in self._calls
                if goes:
                    self._marks[doubt.mark_of(part)] = part.name
            elif isinstance(part, pb.PastCall):
                child_id = part.id.partition("/")[0]
                goes = whole or self._concerns(part.id) or child_id in self._children
            elif isinstance(part, pb.PastCalls):
                # A fingerprint could confirm a guess at a call's arguments.
                kept = [self._marks.get(each, each) for each in part.in_doubt]
                changed, goes = changed or kept != part.in_doubt, False
                part.in_doubt[:] = kept
            elif isinstance(part, pb.Signal):
                goes = _loop_of(event) == self._loop and part in self._signals
            elif isinstance(part, pb.Failure):
                # A guard or a provider may quote what it refuses.
                link = before.link if event.HasField("report_made") else None
                turn = link.turn if link else event.turn
                goes = whole or (turn > 0 and turn in self._turns and event.seq > self._original)
            else:
                goes = whole
            if goes:
                self._blob_ids.update(file.blob_id for file in getattr(part, "attachments", ()))
                changed |= content.blank(part)
                changed |= content.blank_annotations(part, self.texts)
        self.blanked.update([event.seq] if changed else ())
        self._outputs.note(event, before, changed=changed)
        self._tasks.note(event, before, changed=changed)
        return changed

    def _repeats(self, part: Any, event: pb.Event) -> bool:
        if isinstance(part, pb.ToolCall | pb.PastCall):
            return False
        files = getattr(part, "attachments", ()) if not event.turn else ()
        has_file = any(file.blob_id in self._blob_ids for file in files)
        return has_file or not self.texts.isdisjoint(content.texts_of(part))

    def _follow(self, event: pb.Event, before: State, *, is_near: bool) -> None:
        """Notes the calls, waits and children through which the message goes on."""
        for call in event.assistant_message.tool_calls:
            if is_near and call.arguments_json in self.texts:
                self._calls.add(call.id)
            if call.name == "read_result" and not self._blob_ids.isdisjoint(
                content.strings_in(call.arguments_json)
            ):
                self._calls.add(call.id)
                self._results.add(call.id)
        if (made := event.attempt_opened).call.id:
            given = made.inputs_json, made.call.arguments_json
            if self._follows_from(event, before) or (is_near and not self.texts.isdisjoint(given)):
                self._calls.add(made.call.id)
        started, wait = event.tool_started, event.wait_started.wait
        if started.child_session_id and self._concerns(started.call.id):
            self._children.add(started.child_session_id)
        if wait.id and not wait.child_session_id and self._concerns(call_of(wait).id):
            self._waits[wait.id] = call_of(wait).id
        if event.wait_ended.arguments_json or event.wait_ended.comment:
            # The call's result begins with a note of the reviewer's edit or comment.
            self._results.update({self._waits.get(event.wait_ended.wait_id, "")} & self._calls)

    def _concerns(self, call_id: str) -> bool:
        return call_id in self._calls or call_id in self._results

    def _follows_from(self, event: pb.Event, before: State) -> bool:
        """Whether the event was made from the message, or is a verdict on it."""
        body = getattr(event, kind := event.WhichOneof("kind") or "")
        match kind:
            case "tool_finished" | "call_deferred":
                return body.result.call_id in self._results
            case "turn_queued" if loop := before.loops.get(body.loop):
                is_signalled = body.loop == self._loop and body.wake.signal in self._signals
                return is_signalled or loop.input.text == content.REDACTED
            case "turn_queued":
                return self._concerns(body.call_id)
            case "guard_decided" if body.stage == pb.GUARD_STAGE_OUTPUT:
                return event.turn == self._target.turn and _is_reply(self._target)
            case "guard_decided":
                return body.call_id in self._calls or body.subject_seq in self.blanked
            case "wait_started" | "wait_updated" if body.wait.child_session_id:
                return body.wait.id.partition("/")[0] in self._children
            case "wait_started":
                is_judged = body.wait.review.subject_seq in self.blanked
                return is_judged or call_of(body.wait).id in self._calls
            case "wait_ended":
                return body.wait_id in self._waits
            case "answer_rejected":
                return before.context.last_reply in self.blanked
            case "order_given" if body.order.assignment.workflow.name and not body.order.call_id:
                # The input of an iteration's workflow is made from that iteration's message.
                if is_made_from_it := bool(before.active and before.active.seq in self.blanked):
                    self._children.add(body.order.child_session_id)
                return is_made_from_it
            case "order_given" if body.order.step and event.seq - 1 in self.blanked:
                # The task holds the inputs of the attempt that has just been opened.
                return True
            case "order_given":
                return self.is_in_origin or body.order.child_session_id in self._children
            case "answer_given" if before.workflow and (step := before.flow.steps.get(body.step)):
                return step.result is not None and step.result.content == content.REDACTED
            case "attempt_opened" if self.is_in_origin:
                return True
        return self._outputs.are_in(event, before)


def _loop_of(event: pb.Event) -> int:
    return getattr(getattr(event, event.WhichOneof("kind") or ""), "loop", 0)


def _wait_of(event: pb.Event) -> pb.Wait:
    return event.wait_updated.wait if event.HasField("wait_updated") else event.wait_started.wait


def _is_reply(event: pb.Event) -> bool:
    return event.HasField("assistant_message") or event.HasField("reply_held")
