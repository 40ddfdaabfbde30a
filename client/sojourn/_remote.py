"""One session on the server, as reached by single calls."""

import contextlib
import dataclasses
import io
import itertools
from collections.abc import AsyncGenerator
from typing import Any

from sojourn import v1 as pb
from sojourn._connection import Connection
from sojourn._errors import (
    AlreadyExistsError,
    NotFoundError,
    PermissionDeniedError,
    SojournError,
    from_failure,
)
from sojourn._messages import Secrets, build, new_id, secret_values
from sojourn._tools import Tool, definitions


@dataclasses.dataclass(eq=False)
class Remote:
    connection: Connection
    id: str
    tools: dict[str, Tool] | None
    """The client tools to run here. None leaves the session's tools to other clients."""
    overrides: pb.AgentSpec
    """The settings that the user asked for, apart from client tools."""
    creation: pb.CreateSessionRequest | None
    """The request that creates the session, or None once the session is known to exist."""
    left_at: int | None = dataclasses.field(default=None, init=False)
    """The position up to which the last turn was followed."""

    async def establish(self) -> None:
        if not (creation := self.creation):
            return
        try:
            await self.connection.ask("CreateSession", creation)
        except (AlreadyExistsError, PermissionDeniedError) as refusal:
            if creation.history:
                # The server knows a repeat, so this session has another past than was asked for.
                raise
            # A token that may not create such a session may still use one that exists.
            expected = pb.SessionIdentity(
                agent=creation.agent.name, metadata=creation.metadata, owner=creation.owner
            )
            request = pb.GetSessionRequest(session_id=self.id, expected=expected)
            try:
                state = (await self.connection.ask("GetSession", request)).session
            except NotFoundError:
                raise refusal from None
            await self._declare_tools(state.agent)
        self.creation = None

    async def _declare_tools(self, pinned: pb.AgentSpec) -> None:
        tools = definitions(self.tools)
        if self.tools is None or tools == list(pinned.client_tools):
            return
        try:
            await self._submit(command(set_client_tools=pb.SetClientToolsCommand(tools=tools)))
        except PermissionDeniedError:
            # A token that may not declare tools may still run those that another token declared.
            if self.tools.keys() - {tool.name for tool in pinned.client_tools}:
                raise

    async def ask(self, method: str, **fields: Any) -> Any:
        return await self.connection.ask(method, await self.request(method, **fields))

    async def pages(self, method: str, field: str, **fields: Any) -> AsyncGenerator[Any, None]:
        request = await self.request(method, **fields)
        async for item in self.connection.pages(method, request, field):
            yield item

    async def request(self, method: str, **fields: Any) -> Any:
        request = build(getattr(pb, f"{method}Request"), session_id=self.id, **fields)
        await self.establish()
        return request

    async def state(self) -> pb.Session:
        response: pb.GetSessionResponse = await self.ask("GetSession")
        await self.restore_waits(response.session)
        return response.session

    async def restore_waits(self, state: pb.Session | pb.Workflow) -> None:
        """Reads back in full the waits that the server cut short to fit a response.

        Nobody should run or approve a call or an answer of which they have seen only a part.
        """
        cut = {wait.id: wait for wait in state.waits if state.clipped and _subject(wait).ByteSize()}
        events = self.backward(state.last_seq)
        while cut and (event := await anext(events, None)):
            if wait := cut.pop(event.wait_started.wait.id, None):
                _subject(wait).CopyFrom(_subject((await self.whole(event)).wait_started.wait))

    async def submit(self, command_id: str | None = None, **kind: Any) -> pb.Ack:
        order = command(command_id, **kind)
        if self.creation:
            self.creation.for_message = order.HasField("send") or order.HasField("steer")
        await self.establish()
        return await self._submit(order)

    async def _submit(self, order: pb.Command) -> pb.Ack:
        request = pb.SubmitRequest(session_id=self.id, command=order)

        async def attempt() -> pb.Ack:
            return accepted((await self.connection.ask_once("Submit", request)).ack)

        return await self.connection.retrying(attempt)

    async def give_secrets(self, wait_id: str, secrets: Secrets, *, was_seen: bool) -> None:
        """Secrets end all of a turn's waits for them, so a wait that was seen may have gone."""
        try:
            await self.submit(
                secrets=secrets, give_secrets=build(pb.GiveSecretsCommand, wait_id=wait_id)
            )
        except SojournError as error:
            if not (was_seen and error.reason == "WAIT_NOT_PENDING"):
                raise

    async def delete(self) -> None:
        request = await self.request("DeleteSession")
        attempts = itertools.count()

        async def attempt() -> None:
            # On a retry, "not found" means that the first attempt worked and its answer was lost.
            with contextlib.suppress(*[NotFoundError] if next(attempts) else []):
                await self.connection.ask_once("DeleteSession", request)

        await self.connection.retrying(attempt)

    async def sibling(self) -> "Remote":
        """Creates a new session with the same agent, labels, tools and overrides."""
        state = await self.state()
        agent = pb.AgentSpec(client_tools=definitions(self.tools))
        agent.MergeFrom(self.overrides)
        agent.name = state.agent.name
        request = pb.CreateSessionRequest(
            session_id=new_id(), agent=agent, metadata=state.metadata, owner=state.owner
        )
        await self.connection.ask("CreateSession", request)
        return dataclasses.replace(self, id=request.session_id)

    async def read_blob(self, blob_id: str) -> bytes:
        request = await self.request("ReadBlob", blob_id=blob_id)

        async def attempt() -> bytes:
            blob = io.BytesIO()

            async def take(piece: bytes) -> None:
                blob.write(piece)

            await self.connection.download_once("ReadBlob", request, take)
            return blob.getvalue()

        return await self.connection.retrying(attempt)

    async def model_request(self, seq: int, number: int | None) -> pb.ModelRequest:
        request = await self.request("ReadModelRequest", seq=seq, number=number)

        async def attempt() -> pb.ModelRequest:
            parts: list[pb.ModelRequest] = []

            async def take(part: pb.ModelRequest) -> None:
                parts.append(part)

            await self.connection.download_once("ReadModelRequest", request, take, "request")
            parts[0].body = b"".join([part.body for part in parts])
            return parts[0]

        return await self.connection.retrying(attempt)

    async def whole(self, event: pb.Event) -> pb.Event:
        if event.whole_blob_id:
            event.ParseFromString(await self.read_blob(event.whole_blob_id))
        return event

    async def history(self, after: int, until: int | None = None) -> AsyncGenerator[pb.Event, None]:
        """Yields events as they are stored, up to `until` or to the journal's present end."""
        while until is None or after < until:
            page_size = 0 if until is None else min(until - after, 1000)
            page = await self.ask("ListEvents", after_seq=after, page_size=page_size)
            until = page.last_seq if until is None else min(until, page.last_seq)
            for event in page.events:
                after = event.seq
                yield event

    async def backward(self, last_seq: int) -> AsyncGenerator[pb.Event, None]:
        window = 16
        while last_seq:
            start = max(last_seq - window, 0)
            for event in reversed([event async for event in self.history(start, last_seq)]):
                yield event
            last_seq, window = start, min(window * 2, 1000)

    async def ending(self, turn: int, last_seq: int) -> pb.Event:
        """Finds the event that ended a turn, or the latest such event if `turn` is 0.

        It reads the journal backwards, so an older turn costs more.
        """
        async for event in self.backward(last_seq):
            if event.HasField("turn_finished") and turn in (0, event.turn):
                return await self.whole(event)
            if event.HasField("turn_queued") and event.turn < turn:
                break
        which = f"turn {turn}" if turn else "turn yet"
        raise NotFoundError(f"the session {self.id} has no {which}", "TURN_NOT_FOUND")

    async def last_message(self, turn: int, last_seq: int) -> pb.AssistantMessage:
        """Finds the model's last reply in a turn. It is empty if there was none."""
        async for event in self.backward(last_seq):
            if event.turn == turn and event.HasField("assistant_message"):
                return (await self.whole(event)).assistant_message
            if event.turn == turn and event.HasField("turn_started"):
                break
        return pb.AssistantMessage()


def _subject(wait: pb.Wait) -> Any:
    if wait.review.check or wait.review.command:
        return wait.review
    if wait.HasField("question"):
        return wait.question
    calls = (wait.review.call, wait.client_tool.call, wait.reconcile.call)
    return next((call for call in calls if call.id), pb.ToolCall())


def command(command_id: str | None = None, secrets: Secrets = None, **kind: Any) -> pb.Command:
    return build(pb.Command, id=command_id or new_id(), **kind, secrets=secret_values(secrets))


def accepted(ack: pb.Ack) -> pb.Ack:
    if ack.HasField("failure"):
        raise from_failure(ack.failure)
    return ack
