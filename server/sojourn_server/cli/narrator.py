"""Tells a session's events and deltas as a conversation."""

from collections.abc import Callable
from typing import Literal, Protocol

from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli import output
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


def marked(voice: Voice, text: str) -> str:
    marks = {"user": "> ", "answer": "", "note": "· ", "question": "? ", "error": "Error: "}
    return marks[voice] + text


class PlainScreen:
    """Writes the model's text and the answers to commands to `main`, and the rest to `aside`."""

    def __init__(self, main: Writer = output.write, aside: Writer = output.write_aside) -> None:
        self._main = main
        self._aside = aside
        self._mid_line = False

    def write(self, text: str) -> None:
        if text:
            self._main(text)
            self._mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def say(self, voice: Voice, text: str) -> None:
        self.end_line()
        (self._main if voice == "answer" else self._aside)(f"{marked(voice, text)}\n")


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
                self._screen.say("note", f"Loop {loop}: {brief(event.turn_queued.input.text)}")
            case "turn_queued" if failed := event.turn_queued.retry_of:
                self._screen.say("note", f"Turn {event.turn} goes on from turn {failed}.")
            case "turn_queued":
                self._said(event.turn_queued.input)
            case "turn_steered":
                self._said(event.turn_steered.input)
            case "wait_started" if event.wait_started.wait.HasField("outage"):
                self.waiting(event.wait_started.wait)
            case "wait_ended" if event.wait_ended.wait_id in self._outage_waits:
                self._outage_waits.remove(event.wait_ended.wait_id)
            case "loop_plan_failed" if event.loop_plan_failed.outage:
                self._planner_stalled(event.loop_plan_failed)
            case "assistant_message":
                self._outages.tell(None)
                self._replied(event.assistant_message)
            case "tool_started" if child := event.tool_started.child_session_id:
                self._screen.say("note", brief(f"{event.tool_started.call.name} works in {child}"))
            case "tool_finished":
                result = event.tool_finished.result
                name = self._tools.pop(result.call_id, "A tool")
                outcome = enum_word(pb.ToolOutcome, result.outcome)
                # A handoff that succeeds is told by its own event, which says more.
                if (name, outcome) != ("handoff", "succeeded"):
                    self._screen.say("note", brief(f"{name} {outcome}: {result.content}"))
            case "turn_finished":
                self._streamed = self._shown = ""
                self._outages.forget()
                self._finished(event.turn_finished.result)
            case _ if remark := _remark(event):
                self._screen.say("note", brief(remark, 300))
        self._stalled_loops.discard(event.loop_planned.loop)

    def _planner_stalled(self, failed: pb.LoopPlanFailed) -> None:
        if failed.loop not in self._stalled_loops:
            self._stalled_loops.add(failed.loop)
            cause = brief(failed.failure.message, 300)
            self._screen.say("note", f"Loop {failed.loop} waits for its planner's model: {cause}")

    def _show(self, text: str) -> None:
        if not text.startswith(self._shown):
            self._screen.say("note", STARTED_AGAIN)
            self._shown = ""
        self._screen.write(text[len(self._shown) :])
        self._shown = text

    def _said(self, said: pb.Input) -> None:
        files = "".join(f" [{file.name or file.media_type}]" for file in said.attachments)
        self._screen.say("user", said.text + files)

    def _replied(self, reply: pb.AssistantMessage) -> None:
        self._show(reply.text)
        self._streamed = self._shown = ""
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
        case "wait_started" if reason := event.wait_started.wait.reason:
            return f"Waiting: {reason}"
        case "wait_ended" if event.wait_ended.outcome != pb.WAIT_OUTCOME_SATISFIED:
            return f"{enum_word(pb.WaitOutcome, event.wait_ended.outcome).capitalize()}."
        case "answer_rejected":
            return f"The model is asked again: {event.answer_rejected.reason}"
        case "session_faulted":
            return "The server hit a fault of its own. Its log has the cause."
        case "session_paused":
            return "Paused."
        case "context_reset":
            return "The context was reset."
        case "context_compacted":
            return "The context was compacted."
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
