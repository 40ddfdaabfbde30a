"""Brings in a conversation that was held elsewhere, as turns that have ended.

They are made of the usual events, so all that reads a journal takes them like any others.
"""

import contextlib
import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.config.fields import TOOL_NAME
from sojourn_server.core import checks
from sojourn_server.core.calls import results
from sojourn_server.core.draft import Draft
from sojourn_server.core.input import Request
from sojourn_server.core.turn import turns
from sojourn_server.core.turn.replies import MAX_CALLS_PER_REPLY
from sojourn_server.core.units import digest
from sojourn_server.errors import Fault, invalid
from sojourn_server.slices import paced
from sojourn_server.text import quoted

MAX_MESSAGES = 20_000
"""A call that has no result counts as one more, since it is given one."""
_OUTCOMES = frozenset(pb.ToolOutcome.values()) - {pb.TOOL_OUTCOME_PENDING}
_NO_RESULT = "Outcome unknown: the history has no result for this call. It may have taken effect."


@dataclass(slots=True)
class Part:
    """A user's message, or a reply with the results of its calls."""

    index: int
    is_users: bool
    texts: list[str] = field(default_factory=list)
    attachments: Sequence[pb.Attachment] = ()
    calls: list[pb.ToolCall] = field(default_factory=list)
    results: dict[int, tuple[int, pb.ToolResult]] = field(default_factory=dict)
    """By the place of its call, each result with its own place in the history."""
    size: int = 0


def digest_of(history: Sequence[pb.HistoryMessage]) -> bytes:
    return hashlib.sha256(b"".join(map(digest, paced(history)))).digest()


def tidy(history: Sequence[pb.HistoryMessage]) -> list[Part]:
    """Leaves out what is empty, joins the assistant's runs, and gives each result to its call."""
    _check_length(len(history))
    parts: list[Part] = []
    unanswered: dict[str, deque[int]] = {}
    for index, message in enumerate(paced(history)):
        with _placed(index):
            _check(message)
            for result in paced(message.results):
                if not (places := unanswered.get(result.call_id)):
                    problem = "answers no open call of the assistant's message just before it"
                    raise invalid(f"the result for {quoted(result.call_id)}", problem)
                parts[-1].results[places.popleft()] = index, result
                parts[-1].size += result.ByteSize()
            if not (message.text.strip() or message.attachments or message.tool_calls):
                continue
            is_users = message.role == "user"
            if is_users or not parts or parts[-1].is_users or parts[-1].results:
                parts.append(Part(index, is_users, attachments=message.attachments))
                unanswered = {}
            _add(parts[-1], message, unanswered)
    _check_length(sum(1 + len(part.calls) for part in paced(parts)))
    return parts


def _add(part: Part, message: pb.HistoryMessage, unanswered: dict[str, deque[int]]) -> None:
    if len(part.calls) + len(message.tool_calls) > MAX_CALLS_PER_REPLY:
        raise invalid("the reply", f"has more than {MAX_CALLS_PER_REPLY} calls")
    part.texts += [message.text] if message.text.strip() else []
    part.size += message.ByteSize()
    for call in message.tool_calls:
        if not TOOL_NAME.fullmatch(call.name):
            raise invalid(f"the tool name {quoted(call.name)}", f"must match {TOOL_NAME.pattern}")
        unanswered.setdefault(call.id, deque()).append(len(part.calls))
        part.calls.append(call)


def _check_length(count: int) -> None:
    if count > MAX_MESSAGES:
        raise invalid("history", f"has {count:,} messages and results, and the limit is 20,000")


@contextlib.contextmanager
def _placed(index: int) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise Fault(fault.code, fault.reason, f"history[{index}]: {fault.message}") from None


def _check(message: pb.HistoryMessage) -> None:
    if (role := message.role) in ("system", "developer"):
        advice = "leave it out, or give it as the session's instructions"
        raise invalid("role", f"is {role!r}, but instructions come from the agent: {advice}")
    if role not in ("user", "assistant", "tool"):
        raise invalid("role", f"is {quoted(role)}, and must be user, assistant or tool")
    if message.tool_calls and role != "assistant":
        raise invalid("tool_calls", "can only be the assistant's")
    if message.attachments and role != "user":
        raise invalid("attachments", "can only be a user's or a result's")
    if message.text and role == "tool":
        raise invalid("text", "cannot be a tool's: give it as the content of a result")
    for files in (message.attachments, *(result.attachments for result in paced(message.results))):
        checks.check_attachments("attachments", files)
        if any(file.WhichOneof("content") == "blob_id" for file in files):
            raise invalid("attachments", "each need their data, since a new session has no blobs")
    if any(result.outcome not in _OUTCOMES for result in message.results):
        raise invalid("a result's outcome", "must say that its call has ended")


@dataclass(eq=False)
class BringIn(Request[None]):
    """Adds some parts to a journal that no reader can find yet. It is for `Machine.rehearse`."""

    parts: Sequence[Part]
    is_last: bool

    def decide(self, draft: Draft) -> None:
        for part in self.parts:
            if part.is_users or not draft.state.active:
                with _placed(part.index):
                    _begin_turn(draft, part if part.is_users else Part(part.index, is_users=True))
            if not part.is_users:
                _reply(draft, part)
        if self.is_last and draft.state.active:
            turns.complete_turn(draft)


class TakeUpHistory(Request[None]):
    """Makes such a journal a session."""

    adopts = True

    def decide(self, draft: Draft) -> None:
        draft.emit(pb.HistoryBroughtIn(turns=draft.state.turn_count))


def _begin_turn(draft: Draft, said: Part) -> None:
    if draft.state.active:
        turns.complete_turn(draft)
    message = draft.stored_input(pb.Input(text="".join(said.texts), attachments=said.attachments))
    turns.queue_turn(draft, pb.TurnQueued(input=message, brought_in=True))
    draft.emit(pb.TurnStarted(), turn=draft.state.turn_count)


def _reply(draft: Draft, part: Part) -> None:
    reply = pb.AssistantMessage(text="\n\n".join(part.texts), finish_reason=pb.FINISH_REASON_STOP)
    for place, call in enumerate(part.calls):
        call_id, arguments = f"call_{draft.next_seq}_{place}", call.arguments_json.strip() or "{}"
        reply.tool_calls.add(id=call_id, name=call.name, arguments_json=arguments)
        reply.tool_calls[-1].shown = draft.policy.shows_tool(draft.state, call.name)
        reply.finish_reason = pb.FINISH_REASON_TOOL_CALLS
    draft.emit(reply)
    for place, opened in enumerate(list(draft.state.turn.calls.values())):
        if place not in part.results:
            results.close(draft, opened, pb.TOOL_OUTCOME_UNKNOWN, _NO_RESULT)
            continue
        index, given = part.results[place]
        outcome = given.outcome or pb.TOOL_OUTCOME_SUCCEEDED
        result = pb.ToolResult(outcome=outcome, content=given.content)
        result.attachments.extend(given.attachments)
        with _placed(index):
            results.finish(draft, opened, result)
