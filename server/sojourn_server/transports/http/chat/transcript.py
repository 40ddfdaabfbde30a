"""Folds a session's updates into the conversation that a page draws, whatever its protocol."""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.conversation.shown import PAGE_COMMAND
from sojourn_server.slices import paced

ASK_USER = "ask_user"
OURS = re.compile(r"sojourn-(\d{1,9})(?:-(\d{1,9}))?(?:-([a-z]+))?")
"""An id that the server has made: a turn, perhaps a number within it, and perhaps a kind."""
_OUTCOMES = {
    pb.WAIT_OUTCOME_APPROVED: pb.TOOL_OUTCOME_SUCCEEDED,
    pb.WAIT_OUTCOME_SATISFIED: pb.TOOL_OUTCOME_SUCCEEDED,
    pb.WAIT_OUTCOME_DENIED: pb.TOOL_OUTCOME_DENIED,
}
_PROBLEMS = {
    pb.TOOL_OUTCOME_FAILED: "The call failed.",
    pb.TOOL_OUTCOME_DENIED: "The call was denied.",
    pb.TOOL_OUTCOME_SKIPPED: "The call was skipped.",
    pb.TOOL_OUTCOME_UNKNOWN: "The call was cut short, and may have taken effect.",
}


def our_id(*parts: object) -> str:
    return "-".join(["sojourn", *map(str, parts)])


def command_id(message_id: str, version: str = "0") -> str:
    """The journal keeps a page's own id for a message in the id of the command that sent it.

    Each edit and each regeneration of the message has another `version`.
    """
    return f"{PAGE_COMMAND}{version}:{message_id}"


def message_id(queued: pb.Event) -> str:
    if queued.command_id.startswith(PAGE_COMMAND):
        return queued.command_id.removeprefix(PAGE_COMMAND).partition(":")[2]
    return our_id(queued.turn, "user")


def call_id_of(wait: pb.Wait) -> str:
    """A question, and whatever a subagent waits for, is drawn as a call of its own."""
    if wait.HasField("question") or wait.child_session_id:
        return wait.id
    return wait.review.call.id or wait.client_tool.call.id


class Stage(enum.Enum):
    RUNNING = enum.auto()
    REVIEW = enum.auto()
    """The page is asked to approve it."""
    HANDED = enum.auto()
    """The page is to give its result."""
    ENDED = enum.auto()


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: str | pb.QuestionWait
    stage: Stage = Stage.RUNNING
    review_id: str = ""
    outcome: pb.ToolOutcome.ValueType = pb.TOOL_OUTCOME_UNSPECIFIED
    content: str = ""
    is_drawn: bool = False

    @property
    def problem(self) -> str:
        problem = _PROBLEMS.get(self.outcome, "")
        return problem and (self.content or problem)

    def end(self, outcome: pb.ToolOutcome.ValueType, content: str = "") -> None:
        self.stage, self.outcome, self.content = Stage.ENDED, outcome, content or self.content


@dataclass(slots=True)
class Step:
    """One reply of the model, with the steers that came before it and the calls that it made."""

    steers: dict[str, str] = field(default_factory=dict)
    reasoning: str = ""
    text: str = ""
    sources: list[pb.Source] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    is_whole: bool = False


@dataclass(slots=True)
class Turn:
    number: int
    message_id: str
    message: pb.Input | None
    steps: list[Step] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    steers: dict[str, str] = field(default_factory=dict)
    """Those that the model has yet to see."""
    asked: set[str] = field(default_factory=set)
    """The open waits that are for the page."""
    has_started: bool = False
    result: pb.TurnResult | None = None
    size: int = 0

    @property
    def status(self) -> str:
        if self.asked and not self.result:
            return "waiting"
        status = self.result.status if self.result else pb.TURN_STATUS_ACTIVE
        return pb.TurnStatus.Name(status).removeprefix("TURN_STATUS_").lower()

    def open_step(self) -> Step:
        if not self.steps or self.steps[-1].is_whole:
            self.steps.append(Step())
        return self.steps[-1]

    def note(self, call_id: str, given: pb.ToolCall) -> Call:
        """An end user is shown a call's arguments in some events and not in others."""
        call = self.calls.setdefault(call_id, Call(call_id, given.name, ""))
        call.arguments = given.arguments_json or call.arguments
        return call

    def draw(self, call: Call, stage: Stage) -> None:
        """A call is drawn only once it is clear who runs it, and with which arguments."""
        call.stage = stage
        if not call.is_drawn and (call.name != ASK_USER or stage is Stage.HANDED):
            if not self.steps:
                self.steps.append(Step(is_whole=True))
            call.is_drawn = True
            self.steps[-1].calls.append(call)


class Transcript:
    """It leaves out the turns that began before the first event that it is given."""

    def __init__(self, *, may_review: bool) -> None:
        self.turns: dict[int, Turn] = {}
        self.waits: dict[str, pb.Wait] = {}
        self._may_review = may_review
        self._background: dict[str, Call] = {}
        self._last_answer = ""

    def is_for_page(self, wait: pb.Wait) -> bool:
        is_review = self._may_review and bool(wait.review.call.id)
        return is_review or wait.HasField("question") or wait.client_tool.for_user

    def take_all(self, events: Iterable[pb.Event]) -> None:
        for event in paced(events):
            self.take(event)

    def preview(self, delta: pb.Delta) -> None:
        if not (turn := self.turns.get(delta.turn)) or turn.result:
            return
        if delta.text or delta.reasoning or (turn.steps and not turn.steps[-1].is_whole):
            step = turn.open_step()
            if delta.restart:
                step.text = step.reasoning = ""
            step.text += delta.text
            step.reasoning += delta.reasoning

    def take(self, event: pb.Event) -> None:
        match kind := event.WhichOneof("kind"):
            case "turn_queued":
                queued = event.turn_queued
                is_users = queued.input.ListFields() and not (queued.loop or queued.call_id)
                message = queued.input if is_users else None
                self.turns[event.turn] = Turn(event.turn, message_id(event), message)
            case "turns_rewound":
                self.turns = {n: turn for n, turn in self.turns.items() if n < event.turn}
            case "wait_started" | "wait_updated":
                wait = getattr(event, kind).wait
                self.waits[wait.id] = wait
            case "tool_finished":
                result = event.tool_finished.result
                if call := self._background.pop(result.call_id, None):
                    call.end(result.outcome, result.content)
        ended = self.waits.pop(event.wait_ended.wait_id, None)
        if turn := self.turns.get(event.turn):
            turn.size += event.ByteSize()
            self._take_in(turn, event, ended)

    def _take_in(self, turn: Turn, event: pb.Event, ended: pb.Wait | None) -> None:
        match kind := event.WhichOneof("kind"):
            case "turn_started":
                turn.has_started = True
            case "turn_steered":
                steer = event.turn_steered
                # Where there are input guards, the answer to a question comes again as a steer.
                if not (steer.after_step and steer.input.text == self._last_answer):
                    turn.steers[our_id(turn.number, event.seq, "steer")] = steer.input.text
                self._last_answer = ""
            case "reply_started":
                turn.open_step().steers.update(turn.steers)
                turn.steers.clear()
            case "assistant_message":
                reply, step = event.assistant_message, turn.open_step()
                step.text, step.reasoning, step.is_whole = reply.text, reply.reasoning, True
                step.sources = [source for source in reply.sources if source.url]
                for given in reply.tool_calls:
                    turn.note(given.id, given)
            case "tool_started":
                given = event.tool_started.call
                if (call := turn.note(given.id, given)).stage is not Stage.HANDED:
                    turn.draw(call, Stage.RUNNING)
            case "tool_finished" | "call_deferred":
                result = getattr(event, kind).result
                if known := turn.calls.get(result.call_id):
                    turn.draw(known, Stage.ENDED)
                    known.end(result.outcome, result.content)
                    if kind == "call_deferred":
                        self._background[known.id] = known
            case "wait_started" | "wait_updated":
                if self.is_for_page(wait := getattr(event, kind).wait):
                    _ask(turn, wait)
            case "wait_ended" if ended and (asked := turn.calls.get(call_id_of(ended))):
                self._last_answer = event.wait_ended.answer
                turn.asked.discard(ended.id)
                if asked.id == ended.id:
                    outcome = _OUTCOMES.get(event.wait_ended.outcome, pb.TOOL_OUTCOME_SKIPPED)
                    asked.end(outcome, event.wait_ended.answer)
                else:
                    asked.stage = Stage.RUNNING
            case "turn_finished":
                _finish(turn, event.turn_finished.result)
                self.waits = {k: wait for k, wait in self.waits.items() if wait.turn != turn.number}


def _ask(turn: Turn, wait: pb.Wait) -> None:
    turn.asked.add(wait.id)
    if wait.HasField("question"):
        turn.calls[wait.id] = Call(wait.id, ASK_USER, wait.question)
        turn.draw(turn.calls[wait.id], Stage.HANDED)
    elif wait.HasField("review"):
        (call := turn.note(call_id_of(wait), wait.review.call)).review_id = wait.id
        turn.draw(call, Stage.REVIEW)
    else:
        call = turn.note(call_id_of(wait), wait.client_tool.call)
        if wait.client_tool.claimed and not call.is_drawn:
            turn.draw(call, Stage.RUNNING)


def _finish(turn: Turn, result: pb.TurnResult) -> None:
    turn.result = result
    if turn.steps and not (last := turn.steps[-1]).is_whole:
        last.text, last.reasoning, last.is_whole = "", "", True
    if turn.steers:
        turn.steps.append(Step(steers=turn.steers, is_whole=True))
    for call in turn.calls.values():
        if call.stage is not Stage.ENDED:
            call.end(pb.TOOL_OUTCOME_UNKNOWN)
