"""Tells a session's events and deltas as a conversation."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Literal, Protocol

from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli import output
from sojourn_server.cli.activity import ProgressLog
from sojourn_server.cli.output import brief
from sojourn_server.cli.steps import verdict_text
from sojourn_server.cli.words import awaited, call_text, failure_text, outage_text, source_lines

Voice = Literal["user", "answer", "note", "question", "error"]
Writer = Callable[[str], None]

STARTED_AGAIN = "The model started again. The unfinished text above is withdrawn."
CUT_SHORT = {
    pb.FINISH_REASON_LENGTH: "The reply reached its output limit.",
    pb.FINISH_REASON_REFUSED: "The model refused.",
}


class Screen(Protocol):
    def write(self, text: str) -> None:
        """Shows more of the model's text."""

    def end_line(self) -> None: ...

    def say(self, voice: Voice, text: str) -> None:
        """Shows whole lines."""

    def progress(self, call_id: str, text: str) -> None:
        """Shows how far a call has come, in place of what it said before. "" ends that."""


def marked(voice: Voice, text: str) -> str:
    marks = {"user": "> ", "answer": "", "note": "· ", "question": "? ", "error": "Error: "}
    return marks[voice] + text


class PlainScreen:
    """Writes the model's text and the answers to commands to `main`, and the rest to `aside`."""

    def __init__(self, main: Writer = output.write, aside: Writer = output.write_aside) -> None:
        self._main = main
        self._aside = aside
        self._mid_line = False
        self._progress: dict[str, ProgressLog] = {}
        # A note can come in the middle of a reply, and must not put a line break into a file.
        self._shared = main is aside or os.path.sameopenfile(1, 2)

    def write(self, text: str) -> None:
        if text:
            self._main(text)
            self._mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def say(self, voice: Voice, text: str) -> None:
        if self._shared or voice == "answer":
            self.end_line()
        (self._main if voice == "answer" else self._aside)(f"{marked(voice, text)}\n")

    def progress(self, call_id: str, text: str) -> None:
        log = self._progress.pop(call_id, None) or ProgressLog(functools.partial(self.say, "note"))
        if text:
            self._progress[call_id] = log
            log.tell(text)
        else:
            log.close()


class OutageNotes:
    """Says once that a provider is out, however often it is tried, and once that it is back."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._models: set[str] = set()

    def tell(self, wait: pb.Wait | None) -> None:
        """Takes the wait after a failed try, or None when the model answers."""
        if wait is None and self._models:
            self.forget()
            self._screen.say("note", "The model is answering again.")
        elif wait is not None and wait.outage.model not in self._models:
            self._models.add(wait.outage.model)
            self._screen.say("note", outage_text(wait.outage))

    def forget(self) -> None:
        self._models.clear()


class Narrator:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._streamed = ""  # This holds the present reply's text since the model last started it.
        self._shown = ""
        self._tools: dict[str, str] = {}
        self._outages = OutageNotes(screen)
        self._outage_waits: set[str] = set()
        self._stalled_loops: set[int] = set()
        self._outcomes: dict[int, str] = {}  # These queued turns bring background calls' outcomes.
        self._last_ended = ""
        self._waits: dict[str, pb.Wait] = {}
        self._answer = ""

    def attached(self, state: pb.Session) -> None:
        """Learns of the calls and waits that began before the events that are told."""
        self.know(state.background_calls)
        self._waits |= {wait.id: wait for wait in state.waits}

    def know(self, calls: Iterable[pb.ToolCall]) -> None:
        self._tools |= {call.id: call.name for call in calls}

    def waiting(self, wait: pb.Wait) -> None:
        """Notes a wait that is open, which matters if it is an outage."""
        if wait.HasField("outage"):
            self._outage_waits.add(wait.id)
            self._outages.tell(wait)

    def delta(self, delta: pb.Delta) -> None:
        if delta.text or delta.reasoning:
            self._outages.tell(None)
        self._streamed = ("" if delta.restart else self._streamed) + delta.text
        if not self._shown.startswith(self._streamed):
            self._show(self._streamed)

    def event(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "turn_queued" if loop := event.turn_queued.loop:
                self._screen.say(
                    "note", f"Loop {loop}: {brief(event.turn_queued.input.text) or 'runs'}"
                )
            case "turn_queued" if failed := event.turn_queued.retry_of:
                self._screen.say("note", f"Turn {event.turn} goes on from turn {failed}.")
            case "turn_queued" if event.turn_queued.call_id:
                self._outcomes[event.turn] = self._last_ended or "a background call"
            case "turn_started" if name := self._outcomes.pop(event.turn, ""):
                self._screen.say("note", brief(f"The agent is told how {name} ended."))
            case "turn_finished" if self._outcomes.pop(event.turn, ""):
                pass  # It never began, and another turn's reply may be under way.
            case "turn_queued" if event.turn_queued.input.ByteSize():
                self._said(event.turn_queued.input)
            # An answer that must pass input guards goes on as a steer.
            case "turn_steered" if self._answer and self._answer == event.turn_steered.input.text:
                self._answer = ""
            case "turn_steered":
                self._said(event.turn_steered.input)
            case "wait_started" if event.wait_started.wait.HasField("outage"):
                self.waiting(event.wait_started.wait)
            case "wait_ended" if event.wait_ended.wait_id in self._outage_waits:
                self._outage_waits.remove(event.wait_ended.wait_id)
            case "wait_started":
                self._wait_started(event.wait_started.wait)
            case "wait_ended":
                self._wait_ended(event.wait_ended)
            case "call_deferred":
                call_id = event.call_deferred.result.call_id
                name = self._tools.get(call_id, "A call")
                self._screen.say(
                    "note", brief(f"{name} is pending in the background as {call_id}.")
                )
            case "loop_plan_failed" if event.loop_plan_failed.outage:
                self._planner_stalled(event.loop_plan_failed)
            case "assistant_message":
                self._outages.tell(None)
                self._replied(event.assistant_message)
            case "tool_started" if child := event.tool_started.child_session_id:
                self._screen.say("note", brief(f"{event.tool_started.call.name} works in {child}"))
            case "tool_finished":
                self._call_ended(event.tool_finished.result)
            case "turn_finished":
                self._streamed = self._shown = ""
                self._screen.end_line()
                self._outages.forget()
                self._finished(event.turn_finished.result)
            case _ if remark := _remark(event):
                self._screen.say("note", brief(remark, 300))
        self._stalled_loops.discard(event.loop_planned.loop)

    def _wait_started(self, wait: pb.Wait) -> None:
        self._waits[wait.id] = wait
        if wait.HasField("question"):
            self._screen.say("note", brief(f"Waiting for an answer: {wait.question.text}", 300))
        # Every call of a worker's is a wait, and most are over at once.
        elif wait.reason and not wait.HasField("worker"):
            self._screen.say("note", brief(f"Waiting: {wait.reason}", 300))

    def _wait_ended(self, ended: pb.WaitEnded) -> None:
        kind = self._waits.pop(ended.wait_id, pb.Wait()).WhichOneof("kind")
        if ended.answer:
            self._answer = ended.answer
            self._screen.say("user", ended.answer)
        elif ended.outcome == pb.WAIT_OUTCOME_LOST:
            self._screen.say("note", "A worker was lost while it ran a call.")
        elif kind == "question" and ended.outcome == pb.WAIT_OUTCOME_DENIED:
            self._screen.say("note", "Declined.")
        elif kind != "worker" and ended.outcome != pb.WAIT_OUTCOME_SATISFIED:
            self._screen.say("note", f"{enum_word(pb.WaitOutcome, ended.outcome).capitalize()}.")

    def _call_ended(self, result: pb.ToolResult) -> None:
        name = self._last_ended = self._tools.pop(result.call_id, "")
        outcome = enum_word(pb.ToolOutcome, result.outcome)
        # A handoff that succeeds is told by its own event, which says more.
        if (name, outcome) != ("handoff", "succeeded"):
            self._screen.say(
                "note", brief(f"{name or 'A tool'} {outcome}: {result.content}".rstrip(": "))
            )

    def _planner_stalled(self, failed: pb.LoopPlanFailed) -> None:
        if failed.loop not in self._stalled_loops:
            self._stalled_loops.add(failed.loop)
            cause = brief(failed.failure.message, 300)
            self._screen.say("note", f"Loop {failed.loop} waits for its planner's model: {cause}")

    def _show(self, text: str) -> None:
        if not text.startswith(self._shown):
            self._screen.end_line()
            self._screen.say("note", STARTED_AGAIN)
            self._shown = ""
        self._screen.write(text[len(self._shown) :])
        self._shown = text

    def _said(self, said: pb.Input) -> None:
        files = "".join(f" [{file.name or file.media_type}]" for file in said.attachments)
        if said.text or files:
            self._screen.say("user", said.text + files)

    def _replied(self, reply: pb.AssistantMessage) -> None:
        self._show(reply.text)
        self._streamed = self._shown = self._answer = ""
        self._screen.end_line()
        for line in source_lines(reply.sources):
            self._screen.say("note", line)
        if remark := CUT_SHORT.get(reply.finish_reason):
            self._screen.say("note", remark)
        for call in reply.tool_calls:
            self._tools[call.id] = call.name
            self._screen.say("note", brief(f"Calling {call_text(call)}"))

    def _finished(self, result: pb.TurnResult) -> None:
        if result.status == pb.TURN_STATUS_FAILED:
            self._screen.say("error", failure_text(result.failure))
        elif result.status == pb.TURN_STATUS_CANCELLED:
            self._screen.say("note", "Cancelled.")


def _remark(event: pb.Event) -> str:
    match event.WhichOneof("kind"):
        case "turn_recovered":
            return "The turn goes on after a restart."
        case "call_cut":
            return f"The server stopped while it ran the background call {event.call_cut.call_id}."
        case "answer_rejected":
            return f"The model is asked again: {event.answer_rejected.reason}"
        case "session_faulted":
            return "The server hit a fault of its own. Its log has the cause."
        case "message_redacted":
            return f"The message at position {event.message_redacted.seq} was redacted."
        case "session_paused":
            return "Paused."
        case "context_reset" if not event.context_reset.for_iteration:
            return "The context was reset."
        case "turns_rewound":
            first, last = event.turn, event.turns_rewound.last_turn
            return (
                f"Turn {last} was rewound."
                if first == last
                else f"Turns {first} to {last} were rewound."
            )
        case "history_brought_in":
            return "The conversation up to here was brought in."
        case "context_compacted":
            return "The context was compacted."
        case "agent_updated" if event.agent_updated.by_config:
            agent = event.agent_updated.agent
            return f"The agent {agent.name} is now at revision {agent.revision}."
        case "handed_off":
            handed = event.handed_off
            return f"{handed.from_agent} handed off to {handed.agent.name}. {handed.reason}"
        case "attempt_opened":
            return f"{event.attempt_opened.step}: attempt {event.attempt_opened.attempt.number}"
        case "check_decided":
            return f"{event.check_decided.step}: {verdict_text(event.check_decided.verdict)}"
        case "step_finished" if not event.step_finished.HasField("failure"):
            return f"{event.step_finished.step}: completed"
        case "loop_planned" if not event.loop_planned.plan.stop:
            return f"Loop {event.loop_planned.loop} waits for {awaited(event.loop_planned.plan)}."
        case "loop_interrupted":
            stalled = event.loop_interrupted
            return f"Loop {stalled.loop} was interrupted: {failure_text(stalled.failure)}"
        case "loop_finished":
            return f"Loop {event.loop_finished.loop} ended: {event.loop_finished.reason}"
    return ""
