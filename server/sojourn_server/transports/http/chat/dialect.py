"""Compares a turn with what a page has of it. A protocol only words the differences."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.slices import paced
from sojourn_server.transports.http.chat.posts import Held, HeldStep, Post, json_value
from sojourn_server.transports.http.chat.transcript import Call, Stage, Step, Turn

Json = dict[str, Any]


def arguments_of(call: Call) -> str:
    if isinstance(asked := call.arguments, str):
        return asked or "{}"
    schema = {"schema": json_value(asked.schema_json)} if asked.schema_json else {}
    question = {"question": asked.text, "choices": list(asked.choices)} | schema
    return msgspec.json.encode(question).decode()


def outcome_of(call: Call) -> str:
    return pb.ToolOutcome.Name(call.outcome).removeprefix("TOOL_OUTCOME_").lower()


class Dialect(abc.ABC):
    """One response in one protocol."""

    headers: ClassVar[dict[str, str]] = {}
    restates: ClassVar[bool] = False
    """Whether a stream can replace all of the page's messages."""
    last_words: ClassVar[bytes] = b""

    def __init__(self, query: Mapping[str, str]) -> None:
        self.held = Held()
        self._out: list[Json] = []
        self._streaming: dict[tuple[int, str], None] = {}
        self._settled = 0

    def take_output(self) -> bytes:
        out, self._out = self._out, []
        return b"".join([b"data: %b\n\n" % msgspec.json.encode(each) for each in paced(out)])

    def tell(self, turn: Turn) -> bool:
        """It is false if the page has something that is no longer so, and cannot be taken back."""
        for index in paced(range(self._settled, len(turn.steps))):
            if not self._tell_step(turn, index, step := turn.steps[index]):
                return False
            has_ended = all(call.stage is Stage.ENDED for call in step.calls)
            if has_ended and self._settled == index < len(turn.steps) - 1:
                self._settled += 1
        return True

    def _tell_step(self, turn: Turn, index: int, step: Step) -> bool:
        held = self.held.steps.get(index)
        if held and not _goes_on(step, held):
            if not self.take_back(index, step):
                return False
            held = self.held.steps[index] = HeldStep()
        for steer_id, text in step.steers.items():
            if steer_id not in self.held.steers:
                self.held.steers.add(steer_id)
                self.steer(steer_id, text)
        if not held:
            held = self.held.steps[index] = HeldStep()
            self.begin_step()
        for kind in ("reasoning", "text"):
            if more := getattr(step, kind)[len(getattr(held, kind)) :]:
                if (index, kind) not in self._streaming:
                    self._streaming[index, kind] = None
                    self.begin_part(index, kind)
                self.add_to_part(index, kind, more)
                setattr(held, kind, getattr(step, kind))
        if step.is_whole and any(index == each for each, _ in self._streaming):
            self.end_parts()
            self.cite(index, step.sources)
        for call in step.calls:
            if (before := self.held.calls.get(call.id)) not in (call.stage, Stage.ENDED):
                if not self.call(index, call, before):
                    return False
                self.held.calls[call.id] = call.stage
        return True

    def tell_progress(self, given: pb.ToolProgress) -> None:
        if self.held.calls.get(given.call_id) is Stage.RUNNING:
            known = {field.name: value for field, value in given.ListFields()}
            report = {name: known[name] for name in ("message", "done", "total") if name in known}
            self.progress({"toolCallId": given.call_id} | report)

    def end_parts(self) -> None:
        for index, kind in self._streaming:
            self.end_part(index, kind)
        self._streaming.clear()

    def say(self, kind: str, **fields: Any) -> None:
        self._out.append({"type": kind, **fields})

    def take_back(self, index: int, step: Step) -> bool:
        return False

    def restate(self, turns: Iterable[Turn], followed: Turn | None, paging: Json) -> None:
        raise NotImplementedError

    def begin_step(self) -> None:
        return

    def cite(self, index: int, sources: list[pb.Source]) -> None:
        return

    @staticmethod
    @abc.abstractmethod
    def read(body: bytes) -> Post: ...

    @staticmethod
    @abc.abstractmethod
    def messages(turn: Turn) -> list[Json]:
        """The turn as history. It leaves out a reply that is being written."""

    @abc.abstractmethod
    def begin(self, post: Post) -> None: ...

    @abc.abstractmethod
    def steer(self, steer_id: str, text: str) -> None: ...

    @abc.abstractmethod
    def begin_part(self, index: int, kind: str) -> None: ...

    @abc.abstractmethod
    def add_to_part(self, index: int, kind: str, more: str) -> None: ...

    @abc.abstractmethod
    def end_part(self, index: int, kind: str) -> None: ...

    @abc.abstractmethod
    def call(self, index: int, call: Call, before: Stage | None) -> bool: ...

    @abc.abstractmethod
    def progress(self, report: Json) -> None: ...

    @abc.abstractmethod
    def delay(self, cause: str | None) -> None:
        """Says what holds the turn up, or that nothing does any more."""

    @abc.abstractmethod
    def pause(self, turn: Turn, waits: list[pb.Wait]) -> None:
        """Ends the stream, since the turn waits for the page."""

    @abc.abstractmethod
    def finish(self, turn: Turn | None) -> None: ...

    @abc.abstractmethod
    def fail(self, reason: str, message: str) -> None: ...


def _goes_on(step: Step, held: HeldStep) -> bool:
    is_start = step.text.startswith(held.text) and step.reasoning.startswith(held.reasoning)
    return is_start and not held.is_cut
