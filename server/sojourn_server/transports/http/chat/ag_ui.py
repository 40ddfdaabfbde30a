"""AG-UI. A run lasts until its turn ends or waits for the page, and a reply is one message."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, TypeVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.slices import paced
from sojourn_server.transports.http.chat import posts
from sojourn_server.transports.http.chat.dialect import Dialect, Json, arguments_of, outcome_of
from sojourn_server.transports.http.chat.posts import Answer, Held, HeldStep, Post, json_value
from sojourn_server.transports.http.chat.transcript import (
    OURS,
    Call,
    Stage,
    Turn,
    call_id_of,
    our_id,
)

_T = TypeVar("_T")
_LOOKED_BACK = 2000
_ASIDES = "system", "developer", "activity"
_REVIEW_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "reason": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: msgspec.Raw = posts.NOTHING


class _Body(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[msgspec.Raw]
    tools: list[posts.Tool] | None = None
    resume: list[_Resume] | None = None
    forwarded_props: msgspec.Raw = posts.NOTHING


class _Props(msgspec.Struct):
    regenerate: bool = False
    edit: bool = False
    secrets: dict[str, str] = {}


class _Review(msgspec.Struct, rename="camel"):
    approved: bool
    reason: str = ""
    edited_args: msgspec.Raw = posts.NOTHING


class _Call(msgspec.Struct):
    id: str


class _Message(msgspec.Struct, rename="camel"):
    id: str
    role: str
    content: msgspec.Raw = posts.NOTHING
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    error: str | None = None


class _Source(msgspec.Struct, rename="camel"):
    type: Literal["data", "url"]
    value: str
    mime_type: str = ""


class _Named(msgspec.Struct):
    filename: str = ""


class _Part(msgspec.Struct):
    type: Literal["text", "image", "audio", "video", "document"]
    text: str = ""
    source: _Source | None = None
    metadata: msgspec.Raw = posts.NOTHING


class AgUi(Dialect):
    restates = True

    def __init__(self, query: Mapping[str, str]) -> None:
        super().__init__(query)
        self._run: Json = {}
        self._arguments: dict[str, str] = {}

    @staticmethod
    def read(body: bytes) -> Post:
        given = posts.parsed_body(body, _Body)
        props = _object(given.forwarded_props, _Props, "forwardedProps")
        post = Post(given.thread_id, posts.checked_id("runId", given.run_id))
        post.tools, post.secrets = posts.client_tools(given.tools), props.secrets
        recent, is_last = given.messages[-_LOOKED_BACK:], True
        while recent:
            message = posts.parsed(recent.pop(), _Message, "a message")
            ours = OURS.fullmatch(message.id)
            if message.role == "user" and not (ours and ours[3] == "steer"):
                if not is_last:
                    break
                post.message_id = posts.checked_id("the message's id", message.id)
                post.message, post.regenerates = _input(message.content), props.regenerate
                post.earlier, post.insists = posts.unsent(_last_users(recent)), props.edit
            elif message.role == "tool":
                text = message.error or _input(message.content).text
                post.answers[message.tool_call_id] = Answer(text, bool(message.error))
                post.held.calls[message.tool_call_id] = Stage.ENDED
            elif ours and post.held.turn in (0, int(ours[1])):
                post.held.turn = int(ours[1])
                _note_held(message, int(ours[2] or 0), post.held)
            is_last &= message.role in _ASIDES
        if props.regenerate and not post.message:
            raise posts.bad(
                "to regenerate, end the list with the user's message that began the turn"
            )
        for entry in given.resume or ():
            post.answers[entry.interrupt_id] = _answer(entry)
        return post

    @staticmethod
    def messages(turn: Turn) -> list[Json]:
        messages: list[Json] = []
        if turn.message:
            content = _content(turn.message)
            messages.append({"id": turn.message_id, "role": "user", "content": content})
        for index, step in enumerate(turn.steps):
            messages += ({"id": k, "role": "user", "content": v} for k, v in step.steers.items())
            if not step.is_whole:
                break
            if step.reasoning:
                messages.append(_reasoning(turn.number, index, step.reasoning))
            if step.text or step.calls:
                reply: Json = {"id": our_id(turn.number, index), "role": "assistant"}
                reply |= {"content": step.text} if step.text else {}
                reply |= {"toolCalls": [*map(_tool_call, step.calls)]} if step.calls else {}
                messages.append(reply | {"metadata": {"turn": turn.number, "status": turn.status}})
            for call in step.calls:
                if call.stage is Stage.ENDED:
                    problem = {"error": call.problem} if call.problem else {}
                    messages.append({"id": _result_id(call), **_result(call), **problem})
        return messages

    def begin(self, post: Post) -> None:
        self._run = {"threadId": post.session_id, "runId": post.request_id}
        self.say("RUN_STARTED", **self._run)

    def restate(self, turns: Iterable[Turn], followed: Turn | None, paging: Json) -> None:
        self.end_parts()
        messages = [message for turn in paced(turns) for message in self.messages(turn)]
        if not any(message["role"] == "reasoning" for message in messages):
            # A client keeps its own reasoning if a snapshot has none, so that must be emptied.
            stale = (index for index, step in self.held.steps.items() if step.reasoning)
            messages += (_reasoning(self.held.turn, index, "") for index in stale)
        self.say("MESSAGES_SNAPSHOT", messages=messages, metadata=paging)
        self.held = Held(followed.number if followed else 0)
        for index, step in enumerate(followed.steps if followed else ()):
            self.held.steers.update(step.steers)
            if step.is_whole:
                self.held.steps[index] = HeldStep(step.reasoning, step.text)
                self.held.calls |= {call.id: call.stage for call in step.calls}
                self._arguments |= {call.id: arguments_of(call) for call in step.calls}

    def steer(self, steer_id: str, text: str) -> None:
        self.say("TEXT_MESSAGE_START", messageId=steer_id, role="user")
        self.say("TEXT_MESSAGE_CONTENT", messageId=steer_id, delta=text)
        self.say("TEXT_MESSAGE_END", messageId=steer_id)

    def _part_id(self, index: int, kind: str) -> str:
        return our_id(self.held.turn, index) + ("" if kind == "text" else "-reasoning")

    def begin_part(self, index: int, kind: str) -> None:
        part_id = self._part_id(index, kind)
        if kind == "text":
            self.say("TEXT_MESSAGE_START", messageId=part_id, role="assistant")
        else:
            self.say("REASONING_START", messageId=part_id)
            self.say("REASONING_MESSAGE_START", messageId=part_id, role="reasoning")

    def add_to_part(self, index: int, kind: str, more: str) -> None:
        self.say(
            f"{kind.upper()}_MESSAGE_CONTENT", messageId=self._part_id(index, kind), delta=more
        )

    def end_part(self, index: int, kind: str) -> None:
        self.say(f"{kind.upper()}_MESSAGE_END", messageId=self._part_id(index, kind))
        if kind == "reasoning":
            self.say("REASONING_END", messageId=self._part_id(index, kind))

    def call(self, index: int, call: Call, before: Stage | None) -> bool:
        if before is None:
            self._arguments[call.id], parent = arguments_of(call), self._part_id(index, "text")
            about = {"toolCallId": call.id}
            self.say("TOOL_CALL_START", **about, toolCallName=call.name, parentMessageId=parent)
            self.say("TOOL_CALL_ARGS", **about, delta=arguments_of(call))
            self.say("TOOL_CALL_END", **about)
        elif call.stage is Stage.HANDED and call.review_id:
            # A reviewer may have changed the arguments that the page is about to use.
            return self._arguments.get(call.id) == arguments_of(call)
        if call.stage is Stage.ENDED:
            self.say("TOOL_CALL_RESULT", messageId=_result_id(call), **_result(call))
        return True

    def progress(self, report: Json) -> None:
        self.say("CUSTOM", name="sojourn.progress", value=report)

    def delay(self, cause: str | None) -> None:
        self.say("CUSTOM", name="sojourn.waiting", value={"waitingFor": cause})

    def pause(self, turn: Turn, waits: list[pb.Wait]) -> None:
        outcome: Json
        if interrupts := [_interrupt(wait) for wait in waits if not wait.HasField("client_tool")]:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        else:
            handed = [call.id for call in turn.calls.values() if call.stage is Stage.HANDED]
            outcome = {"type": "success", "pendingToolCallIds": handed}
        metadata = {"turn": turn.number, "status": "waiting"}
        self.say("RUN_FINISHED", **self._run, outcome=outcome, metadata=metadata)

    def finish(self, turn: Turn | None) -> None:
        if not (turn and (result := turn.result)):
            self.say("RUN_FINISHED", **self._run, outcome={"type": "success"})
        elif result.status == pb.TURN_STATUS_FAILED:
            self.fail(result.failure.reason, result.failure.message)
        else:
            outcome = "cancelled" if result.status == pb.TURN_STATUS_CANCELLED else "success"
            metadata: Json = {"turn": turn.number, "status": turn.status}
            if result.finish_reason == pb.FINISH_REASON_LENGTH:
                metadata["truncated"] = True
            has_output = result.output_json not in ("", "null")
            output = {"result": json_value(result.output_json)} if has_output else {}
            self.say(
                "RUN_FINISHED", **self._run, outcome={"type": outcome}, metadata=metadata, **output
            )

    def fail(self, reason: str, message: str) -> None:
        self.say("RUN_ERROR", code=reason, message=message)


def _object(given: msgspec.Raw, kind: type[_T], place: str) -> _T:
    """The protocol allows any value here, and only an object can be meant for this server."""
    return posts.parsed(given if posts.begins(given, "{") else b"{}", kind, place)


def _input(content: msgspec.Raw) -> pb.Input:
    if not posts.begins(content, "["):
        return pb.Input(text=posts.parsed(content, str, "a message's content"))
    parts = posts.parsed(content, list[_Part], "a message's content")
    return posts.message_of(
        (part.text for part in parts if part.type == "text"),
        (_file(part.source, part.metadata) for part in parts if part.source),
    )


def _last_users(messages: list[msgspec.Raw]) -> Iterator[tuple[str, Callable[[], pb.Input]]]:
    for raw in reversed(messages):
        message = posts.parsed(raw, _Message, "a message")
        if message.role == "user":
            yield message.id, functools.partial(_input, message.content)
        elif message.role not in _ASIDES:
            return


def _file(source: _Source, metadata: msgspec.Raw) -> pb.Attachment:
    read = posts.file_of if source.type == "data" else posts.file_at
    name = _object(metadata, _Named, "a file's metadata").filename
    return read(source.value, source.mime_type, name)


def _note_held(message: _Message, index: int, held: Held) -> None:
    if message.role == "user":
        held.steers.add(message.id)
        return
    text = "" if message.content == posts.NOTHING else posts.as_text(message.content)
    step = held.steps.setdefault(index, HeldStep())
    setattr(step, "reasoning" if message.role == "reasoning" else "text", text)
    for call in message.tool_calls or ():
        held.calls.setdefault(call.id, Stage.RUNNING)


def _answer(entry: _Resume) -> Answer:
    """Whether it answers a question or a review is known only from the wait."""
    if entry.status == "cancelled":
        return Answer(is_refusal=True)
    answer = Answer("" if entry.payload == posts.NOTHING else posts.as_text(entry.payload))
    try:
        review = msgspec.json.decode(entry.payload, type=_Review)
    except (msgspec.MsgspecError, UnicodeError):
        return answer
    edit = "" if review.edited_args == posts.NOTHING else posts.json_text(review.edited_args)
    answer.review = posts.review(review.approved, review.reason, edit)
    return answer


def _interrupt(wait: pb.Wait) -> Json:
    interrupt: Json = {"id": wait.id, "toolCallId": call_id_of(wait)}
    if wait.HasField("expire_time"):
        interrupt["expiresAt"] = wait.expire_time.ToJsonString()
    if wait.HasField("review"):
        review = {"reason": "tool_call", "message": wait.reason, "responseSchema": _REVIEW_SCHEMA}
        return interrupt | review
    asked = wait.question
    schema = json_value(asked.schema_json) if asked.schema_json else {"type": "string"}
    interrupt |= {} if isinstance(schema, str) else {"responseSchema": schema}
    choices = {"choices": list(asked.choices)}
    return interrupt | {"reason": "input_required", "message": asked.text, "metadata": choices}


def _content(message: pb.Input) -> str | list[Json]:
    if not message.attachments:
        return message.text
    parts: list[Json] = [{"type": "text", "text": message.text}] if message.text else []
    for file in message.attachments:
        url = posts.STORED_FILE + file.blob_id
        source = {"type": "url", "value": url, "mimeType": file.media_type}
        kind = "image" if file.media_type.startswith("image/") else "document"
        parts.append({"type": kind, "source": source, "metadata": {"filename": file.name}})
    return parts


def _reasoning(turn: int, index: int, text: str) -> Json:
    return {"id": our_id(turn, index, "reasoning"), "role": "reasoning", "content": text}


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": arguments_of(call)}
    return {"id": call.id, "type": "function", "function": function}


def _result_id(call: Call) -> str:
    return our_id("result", call.id)


def _result(call: Call) -> Json:
    result = {"role": "tool", "toolCallId": call.id, "content": call.problem or call.content}
    return result | {"metadata": {"outcome": outcome_of(call)}}
