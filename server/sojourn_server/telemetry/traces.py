"""Turns committed events into spans: a turn, and under it its model calls and tool calls.

Spans live only while their session is in memory. A turn that hibernates half-way, or moves, goes
on in a new span, under whoever woke it. A background call's span can outlast its turn's.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sojourn import v1 as pb
from sojourn_server.core.authority import Actor
from sojourn_server.core.machine import Round
from sojourn_server.core.state import State
from sojourn_server.engine.observers import Observer
from sojourn_server.store import SessionRef
from sojourn_server.telemetry import genai
from sojourn_server.telemetry.genai import Attributes, Opening
from sojourn_server.telemetry.words import TOOL_OUTCOME, TURN_STATUS

_PROPAGATOR = TraceContextTextMapPropagator()
# These can name a turn that is still queued.
_BEFORE_START = ("order_taken", "workflow_opened", "command_noted")
_UNFINISHED: Attributes = {"sojourn.unfinished": True}


class Traces(Observer):
    def __init__(self, tracer: Tracer, *, content: bool) -> None:
        self._tracer = tracer
        self._content = content
        self._sessions: dict[tuple[str, str], _Spans] = {}

    def _spans(self, ref: SessionRef) -> "_Spans":
        if (spans := self._sessions.get(ref[1:])) is None:
            spans = self._sessions[ref[1:]] = _Spans(self._tracer, ref, self._content)
        return spans

    def accepted(self, ref: SessionRef, actor: Actor, ack: pb.Ack) -> None:
        if actor.traceparent:
            caller = _PROPAGATOR.extract({"traceparent": actor.traceparent}, Context())
            self._spans(ref).callers[ack.turn] = caller

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        events, state = decided.events, decided.state
        if not events:
            return
        spans = self._spans(ref)
        if link := state.link:
            above = self._sessions.get((ref.tenant, link.parent.ancestors[-1]))
            if above and ref.id in above.children and link.result is None:
                spans.callers[link.turn] = above.children[ref.id]
        spans.follow(events, state)

    def first_token(self, ref: SessionRef) -> None:
        self._spans(ref).first_token()

    def released(self, ref: SessionRef) -> None:
        if spans := self._sessions.pop(ref[1:], None):
            spans.end_all()


@dataclass(slots=True)
class _BackgroundCall:
    turn: int
    parent: Context
    span: Span | None = None


class _Spans:
    """What is open in one session."""

    def __init__(self, tracer: Tracer, ref: SessionRef, content: bool) -> None:
        self.callers: dict[int, Context] = {}
        """The caller's trace for each turn. 0 stands for a command that names no turn."""
        self.children: dict[str, Context] = {}
        """For each child, the span that it works for."""
        self._tracer = tracer
        self._ref = ref
        self._content = content
        # A queued turn has no span yet, so its message is kept here until it starts.
        self._inputs: dict[int, Attributes] = {}
        # Spans take the time of the newest event, and not that of the clock.
        self._now_ns = 0
        self._number = 0
        self._turn: Span | None = None
        self._chat: Span | None = None
        self._asked_at: float | None = None
        self._tools: dict[str, Span] = {}
        self._background: dict[str, _BackgroundCall] = {}

    def follow(self, events: Sequence[pb.Event], state: State) -> None:
        # The events of one commit all have the same time.
        self._now_ns = events[0].time.ToNanoseconds()
        for event in events:
            kind, said = event.WhichOneof("kind"), genai.content(event) if self._content else {}
            if kind == "turn_queued":
                self._inputs[event.turn] = said
                if ended := self._background.pop(event.turn_queued.call_id, None):
                    self.callers[event.turn] = _under(ended.span) if ended.span else ended.parent
                continue
            if event.turn and self._turn is None and kind not in _BEFORE_START:
                self._begin_turn(event.turn, state)
            if kind == "turn_finished":
                self._finish(event.turn, event.turn_finished.result, said)
                self.children = {k: v for k, v in self.children.items() if k in state.children}
            elif kind == "order_given":
                self._note_child(event.order_given.order)
            elif not event.turn and kind in ("tool_started", "tool_finished"):
                self._in_background(event, said, state)
            elif self._turn is not None:
                self._within_turn(kind, event, said, state)
        if not (state.active and state.active.reply_effect):
            self._end_chat(_UNFINISHED)
        self.callers.pop(0, None)

    def _within_turn(
        self, kind: str | None, event: pb.Event, said: Attributes, state: State
    ) -> None:
        match kind:
            case "reply_started":
                self._end_chat(_UNFINISHED)
                self._chat = self._begin(genai.chat(state), _under(self._turn), SpanKind.CLIENT)
                self._asked_at = time.monotonic()
            case "assistant_message":
                self._end_chat(genai.reply(event.assistant_message) | said)
            case "reply_held":
                self._end_chat(genai.reply(event.reply_held.reply))
            case "guard_decided" if event.guard_decided.HasField("usage"):
                self._end_chat(genai.usage(event.guard_decided.usage))
            case "tool_started":
                call = event.tool_started.call
                self._end(self._tools.get(call.id), _UNFINISHED)
                self._tools[call.id] = self._begin(genai.tool(call), _under(self._turn))
                self._tools[call.id].set_attributes(said)
            case "tool_finished":
                result = event.tool_finished.result
                self._end(self._tools.pop(result.call_id, None), said, _error_of(result))
            case "call_deferred":
                call_id = event.call_deferred.result.call_id
                self._background[call_id] = _BackgroundCall(event.turn, _under(self._turn))

    def _in_background(self, event: pb.Event, said: Attributes, state: State) -> None:
        call, result = event.tool_started.call, event.tool_finished.result
        if (known := self._background.get(call.id or result.call_id)) is None:
            # The session has hibernated since the call left its turn.
            origin = state.background[call.id].origin if call.id in state.background else None
            known = _BackgroundCall(origin.turn if origin else 0, self.callers.get(0) or Context())
            self._background[call.id or result.call_id] = known
        if event.HasField("tool_finished"):
            self._end(known.span, said, _error_of(result))
        else:
            self._end(known.span, _UNFINISHED)
            known.span = self._begin(genai.tool(call), known.parent)
            known.span.set_attributes(said | {"sojourn.turn": known.turn})

    def _note_child(self, order: pb.Order) -> None:
        known = self._background.get(order.call_id)
        if served := known.span if known else self._tools.get(order.call_id, self._turn):
            self.children[order.child_session_id] = _under(served)

    def first_token(self) -> None:
        if self._chat is not None and self._asked_at is not None:
            seconds, self._asked_at = time.monotonic() - self._asked_at, None
            self._chat.set_attribute("gen_ai.response.time_to_first_chunk", seconds)

    def _begin_turn(self, number: int, state: State) -> None:
        self._number = number
        # An empty context, since the loop's own may be that of a program which embeds Sojourn.
        caller = self.callers.get(number) or self.callers.get(0) or Context()
        self._turn = self._begin(genai.turn(state, number), caller)
        self._turn.set_attributes(self._inputs.get(number, {}))

    def _finish(self, number: int, result: pb.TurnResult, said: Attributes) -> None:
        self.callers.pop(number, None)
        self._inputs.pop(number, None)
        # A queued turn can be cancelled while another runs, and it has no span to end.
        if number == self._number:
            ending = genai.usage(result.usage) | {"sojourn.status": TURN_STATUS[result.status]}
            self._end_turn(ending | said, result.failure.reason)

    def end_all(self) -> None:
        self._end_turn(_UNFINISHED)
        for call in self._background.values():
            self._end(call.span, _UNFINISHED)

    def _end_turn(self, attributes: Attributes, error: str = "") -> None:
        self._end_chat({} if error else _UNFINISHED, error)
        while self._tools:
            self._end(self._tools.popitem()[1], _UNFINISHED)
        self._end(self._turn, attributes, error)
        self._turn = None

    def _end_chat(self, attributes: Attributes, error: str = "") -> None:
        self._end(self._chat, attributes, error)
        self._chat = None

    def _begin(self, opening: Opening, parent: Context, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        name, attributes = opening
        attributes |= {
            "gen_ai.conversation.id": self._ref.id,
            "sojourn.tenant": self._ref.tenant,
            "sojourn.turn": self._number,
        }
        return self._tracer.start_span(name, parent, kind, attributes, start_time=self._now_ns)

    def _end(self, span: Span | None, attributes: Attributes, error: str = "") -> None:
        if span is not None:
            span.set_attributes(attributes)
            if error:
                span.set_attribute("error.type", error)
                span.set_status(StatusCode.ERROR)
            span.end(self._now_ns)


def _error_of(result: pb.ToolResult) -> str:
    return "" if result.outcome == pb.TOOL_OUTCOME_SUCCEEDED else TOOL_OUTCOME[result.outcome]


def _under(span: Span | None) -> Context:
    assert span is not None, "no turn is open"
    return set_span_in_context(span, Context())
