"""The UI message stream of Vercel's AI SDK. A turn is one assistant message."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.errors import Fault
from sojourn_server.transports.http.chat import posts
from sojourn_server.transports.http.chat.dialect import Dialect, Json, arguments_of
from sojourn_server.transports.http.chat.posts import Answer, Held, HeldStep, Post, json_value
from sojourn_server.transports.http.chat.transcript import OURS, Call, Stage, Step, Turn, our_id

_FINISH_REASONS = {pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_REFUSED: "content-filter"}
# An approval can be given in a message that is no longer the last.
_LOOKED_BACK = 200


class _Body(msgspec.Struct, rename="camel"):
    id: str
    messages: list[msgspec.Raw] = []
    message: msgspec.Raw = posts.NOTHING
    """The SDK's guide to storing chats has a page post only its last message, under this name."""
    trigger: str = "submit-message"
    message_id: str | None = None
    request_id: str = ""
    edit: bool = False
    tools: list[posts.Tool] | dict[str, posts.Tool] | None = None
    secrets: dict[str, str] = {}


class _Head(msgspec.Struct):
    id: str
    role: str


class _Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    id: str | None = None
    text: str = ""
    state: str | None = None
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    provider_executed: bool | None = None
    output: msgspec.Raw = posts.NOTHING
    error_text: str | None = None
    approval: _Approval | None = None


class _Message(_Head):
    parts: list[_Part]


class AiSdk(Dialect):
    headers: ClassVar[dict[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}
    last_words = b"data: [DONE]\n\n"

    def __init__(self, query: Mapping[str, str]) -> None:
        super().__init__(query)
        self._can_reset = query.get("sdk") == "7"
        self._is_in_step = False

    @staticmethod
    def read(body: bytes) -> Post:
        given = posts.parsed_body(body, _Body)
        post = Post(given.id, given.request_id)
        post.tools, post.secrets = posts.client_tools(given.tools), given.secrets
        if not given.messages and given.message != posts.NOTHING:
            given.messages = [given.message]
        if not given.messages:
            raise posts.bad("it has no messages")
        post.regenerates = given.trigger == "regenerate-message"
        last = posts.parsed(subject := _subject(given), _Message, "the last message")
        if last.role == "user":
            post.message_id = posts.checked_id("the message's id", last.id)
            post.may_be_edit, post.insists = given.message_id == last.id, given.edit
            post.message = _input(last)
            if subject is given.messages[-1]:
                post.earlier = posts.unsent(_users_before_last(given.messages))
                post.answers = _earlier_answers(given.messages)
            if post.regenerates and (reply := OURS.fullmatch(given.message_id or "")):
                post.replaced_turn = 0 if reply[3] else int(reply[1])
        elif last.role == "assistant" and (ours := OURS.fullmatch(last.id)):
            if post.regenerates:
                raise posts.bad("only the reply to a user's message can be regenerated")
            post.held.turn = int(ours[1])
            _note_held(last, post.held)
            post.answers = dict(_answers(last))
        else:
            raise posts.bad("the last message must be the user's, or a reply of this server")
        return post

    @staticmethod
    def messages(turn: Turn) -> list[Json]:
        messages: list[Json] = []
        if message := turn.message:
            parts = [_file_part(file) for file in message.attachments]
            parts += [{"type": "text", "text": message.text}] if message.text else []
            messages.append({"id": turn.message_id, "role": "user", "parts": parts})
        if turn.has_started or turn.result:
            parts = [part for each in enumerate(turn.steps) for part in _parts(*each)]
            reply = {"id": our_id(turn.number), "role": "assistant", "parts": parts}
            messages.append(reply | {"metadata": _metadata(turn)})
        return messages

    def begin(self, post: Post) -> None:
        metadata = {"turn": self.held.turn, "status": "active"}
        self.say("start", messageId=our_id(self.held.turn), messageMetadata=metadata)

    def begin_step(self) -> None:
        self._end_step()
        self._is_in_step = True
        self.say("start-step")

    def _end_step(self) -> None:
        if self._is_in_step:
            self.say("finish-step")

    def take_back(self, index: int, step: Step) -> bool:
        if not (self._can_reset and self._is_in_step and index == max(self.held.steps)):
            return False
        self._streaming.clear()
        self.held.steers -= step.steers.keys()
        self.say("reset-step")
        return True

    def steer(self, steer_id: str, text: str) -> None:
        self.say("data-steer", id=steer_id, data={"text": text})

    def begin_part(self, index: int, kind: str) -> None:
        self.say(f"{kind}-start", id=f"{kind}-{index}")

    def add_to_part(self, index: int, kind: str, more: str) -> None:
        self.say(f"{kind}-delta", id=f"{kind}-{index}", delta=more)

    def end_part(self, index: int, kind: str) -> None:
        self.say(f"{kind}-end", id=f"{kind}-{index}")

    def cite(self, index: int, sources: list[pb.Source]) -> None:
        self._out += _source_parts(index, sources)

    def call(self, index: int, call: Call, before: Stage | None) -> bool:
        """The SDK runs a call, and posts a result, only where `providerExecuted` is not set."""
        about = {"toolCallId": call.id, "providerExecuted": call.stage is not Stage.HANDED}
        if before is None or call.stage is Stage.HANDED:
            arguments = json_value(arguments_of(call))
            self.say("tool-input-available", **about, toolName=call.name, input=arguments)
        if call.stage is Stage.REVIEW or (before is None and _was_denied(call)):
            self.say("tool-approval-request", toolCallId=call.id, approvalId=call.review_id)
        if _was_denied(call):
            self.say("tool-output-denied", toolCallId=call.id)
        elif call.problem:
            self.say("tool-output-error", **about, errorText=call.problem)
        elif call.stage is Stage.ENDED:
            self.say("tool-output-available", **about, output=_output(call))
        return True

    def progress(self, report: Json) -> None:
        self.say("data-progress", data=report, transient=True)

    def delay(self, cause: str | None) -> None:
        self.say("message-metadata", messageMetadata={"waitingFor": cause})

    def pause(self, turn: Turn, waits: list[pb.Wait]) -> None:
        self._end_step()
        self.say("finish", finishReason="tool-calls", messageMetadata={"status": "waiting"})

    def finish(self, turn: Turn | None) -> None:
        assert turn
        assert turn.result
        result = turn.result
        self._end_step()
        reason = _FINISH_REASONS.get(result.finish_reason, "stop")
        if result.status == pb.TURN_STATUS_CANCELLED:
            reason = "other"
        elif result.status == pb.TURN_STATUS_FAILED and reason == "stop":
            reason = "error"
        # The SDK reads nothing after an error, so that comes last.
        self.say("finish", finishReason=reason, messageMetadata=_metadata(turn))
        if result.status == pb.TURN_STATUS_FAILED:
            self.fail(result.failure.reason, result.failure.message)

    def fail(self, reason: str, message: str) -> None:
        self.say("error", errorText=f"{reason}: {message}")


def _subject(given: _Body) -> msgspec.Raw:
    if given.message_id and given.trigger == "submit-message":
        for message in reversed(given.messages[-_LOOKED_BACK:]):
            if posts.parsed(message, _Head, "a message").id == given.message_id:
                return message
    return given.messages[-1]


def _input(message: _Message) -> pb.Input:
    return posts.message_of(
        (part.text for part in message.parts if part.type == "text"),
        (
            posts.file_at(part.url, part.media_type, part.filename or "")
            for part in message.parts
            if part.type == "file"
        ),
    )


def _users_before_last(messages: list[msgspec.Raw]) -> Iterator[tuple[str, Callable[[], pb.Input]]]:
    for raw in reversed(messages[-_LOOKED_BACK:-1]):
        try:
            head = posts.parsed(raw, _Head)
        except Fault:
            return
        if head.role == "user":
            yield head.id, functools.partial(lambda raw: _input(posts.parsed(raw, _Message)), raw)
        elif head.role != "system":
            return


def _earlier_answers(messages: list[msgspec.Raw]) -> dict[str, Answer]:
    """The user may answer a reply that has messages queued behind it, or may answer offline."""
    with contextlib.suppress(Fault):
        for raw in reversed(messages[-_LOOKED_BACK:-1]):
            if (head := posts.parsed(raw, _Head)).role == "assistant" and OURS.fullmatch(head.id):
                return dict(_answers(posts.parsed(raw, _Message)))
    return {}


def _note_held(reply: _Message, held: Held) -> None:
    step = HeldStep()
    for part in reply.parts:
        if part.type == "step-start":
            step = held.steps[len(held.steps)] = HeldStep()
        elif part.type in ("text", "reasoning"):
            setattr(step, part.type, getattr(step, part.type) + part.text)
            step.is_cut |= part.state == "streaming"
        elif part.type == "data-steer":
            held.steers.add(part.id or "")
        elif part.tool_call_id:
            held.calls[part.tool_call_id] = _stage_of(part)


def _answers(reply: _Message) -> Iterator[tuple[str, Answer]]:
    for part in reply.parts:
        if part.state == "approval-responded" and (approval := part.approval):
            review = posts.review(bool(approval.approved), approval.reason or "")
            yield approval.id, Answer(is_refusal=not approval.approved, review=review)
        elif part.state == "output-error":
            yield part.tool_call_id, Answer(part.error_text or "", is_refusal=True)
        elif part.state == "output-available":
            yield part.tool_call_id, Answer(posts.as_text(part.output))


def _stage_of(part: _Part) -> Stage:
    if not part.provider_executed:
        return Stage.HANDED
    if (part.state or "").startswith("approval"):
        return Stage.REVIEW
    return Stage.ENDED if (part.state or "").startswith("output") else Stage.RUNNING


def _was_denied(call: Call) -> bool:
    return bool(call.review_id) and call.outcome == pb.TOOL_OUTCOME_DENIED


def _output(call: Call) -> object:
    if call.outcome == pb.TOOL_OUTCOME_PENDING:
        return {"pending": True}
    return json_value(call.content) if call.content[:1] in ("{", "[") else call.content or None


def _metadata(turn: Turn) -> Json:
    metadata: Json = {"turn": turn.number, "status": turn.status}
    if turn.result and turn.result.HasField("failure"):
        failure = turn.result.failure
        metadata["failure"] = {"reason": failure.reason, "message": failure.message}
    if turn.result and turn.result.finish_reason == pb.FINISH_REASON_LENGTH:
        metadata["truncated"] = True
    return metadata


def _file_part(file: pb.Attachment) -> Json:
    url = posts.STORED_FILE + file.blob_id
    return {"type": "file", "mediaType": file.media_type, "filename": file.name, "url": url}


def _source_parts(index: int, sources: list[pb.Source]) -> list[Json]:
    return [
        {"type": "source-url", "sourceId": f"{index}-{n}", "url": each.url, "title": each.title}
        for n, each in enumerate(sources)
    ]


def _parts(index: int, step: Step) -> list[Json]:
    parts: list[Json] = [
        {"type": "data-steer", "id": steer_id, "data": {"text": text}}
        for steer_id, text in step.steers.items()
    ]
    parts.append({"type": "step-start"})
    for kind in ("reasoning", "text"):
        if step.is_whole and (text := getattr(step, kind)):
            parts.append({"type": kind, "text": text, "state": "done"})
    return parts + _source_parts(index, step.sources) + [_call_part(call) for call in step.calls]


def _call_part(call: Call) -> Json:
    part = {
        "type": f"tool-{call.name}",
        "toolCallId": call.id,
        "input": json_value(arguments_of(call)),
        "providerExecuted": call.stage is not Stage.HANDED,
    }
    if call.stage is Stage.REVIEW:
        return part | {"state": "approval-requested", "approval": {"id": call.review_id}}
    if _was_denied(call):
        denial = {"id": call.review_id, "approved": False}
        return part | {"state": "output-denied", "approval": denial}
    if call.problem:
        return part | {"state": "output-error", "errorText": call.problem}
    if call.stage is Stage.ENDED:
        return part | {"state": "output-available", "output": _output(call)}
    return part | {"state": "input-available"}
