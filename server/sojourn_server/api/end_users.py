"""Puts the conversation view around every RPC. The node that serves a call applies it."""

import contextlib
import functools
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.api.service import SERVICE, Handlers
from sojourn_server.core import parts, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.conversation.view import shown
from sojourn_server.errors import no_blob
from sojourn_server.slices import sliced
from sojourn_server.store import Store, naming

_SHARED_BYTES = 16 * 1024
_SHARED_RESPONSES = 128
_NO_BLOB = "none"


class EndUsers:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Viewers of one session who keep up are all sent the same responses.
        self._shared = functools.lru_cache(_SHARED_RESPONSES)(_shown_updates)

    def around(self, api: Handlers) -> Handlers:
        return {name: self._viewed(name, serve) for name, serve in api.items()}

    def _viewed(self, name: str, serve: Callable[..., Any]) -> Callable[..., Any]:
        through = self._stream if SERVICE.methods_by_name[name].server_streaming else self._answer

        def handle(actor: Actor, *given: Any) -> Any:
            return through(serve, actor, *given) if actor.is_end_user else serve(actor, *given)

        return handle

    async def _answer(self, serve: Callable[..., Any], actor: Actor, request: Any) -> Message:
        await self._drop_hidden_files(actor, getattr(request, "session_id", ""), request)
        served = serve(actor, request)
        # A call that lasts for a whole turn must not keep its request.
        del request
        response: Message = await served
        return await sliced(shown, response)

    async def _stream(
        self, serve: Callable[..., Any], actor: Actor, first: Any, *rest: Any
    ) -> AsyncGenerator[Message, None]:
        if isinstance(first, pb.ReadBlobRequest):
            await self._check_blob(actor, first)
        elif isinstance(first, pb.ConverseRequest) and first.HasField("attach"):
            if not first.attach.session_id:
                # Its commands can name files before the attach has been answered.
                first.attach.session_id = str(uuid.uuid4())
                first.attach.agent.SetInParent()
            rest = (self._commands(actor, first.attach.session_id, *rest),)
        async with contextlib.aclosing(serve(actor, first, *rest)) as responses:
            del first
            async for response in responses:
                if (
                    isinstance(response, pb.ConverseResponse)
                    and response.ByteSize() <= _SHARED_BYTES
                ):
                    response = self._shared(response.SerializeToString())
                else:
                    response = await sliced(shown, response)
                if response.ListFields():
                    yield response
                del response

    async def _commands(
        self, actor: Actor, session_id: str, requests: AsyncIterator[pb.ConverseRequest]
    ) -> AsyncIterator[pb.ConverseRequest]:
        async for request in requests:
            await self._drop_hidden_files(actor, session_id, request)
            # A stream that falls silent must not keep its last request.
            held = [request]
            del request
            yield held.pop()

    async def _drop_hidden_files(self, actor: Actor, session_id: str, request: Message) -> None:
        """Attaching a hidden blob would reveal it, so it is refused as one that does not exist."""
        files = await sliced(_stored_files, request)
        if wanted := {file.blob_id for file in files}:
            hidden = await self._hidden(actor, session_id, wanted)
            for file in files:
                if file.blob_id in hidden:
                    file.blob_id = _NO_BLOB

    async def _check_blob(self, actor: Actor, request: pb.ReadBlobRequest) -> None:
        # A whole event goes through the view as it is read.
        is_event = views.whole_event_seq(request.blob_id) is not None
        if not is_event and await self._hidden(actor, request.session_id, {request.blob_id}):
            raise no_blob(request.blob_id)

    async def _hidden(self, actor: Actor, session_id: str, blob_ids: set[str]) -> set[str]:
        """Those that no shown field names."""
        stored, _ = await self._store.directory.find(actor.tenant, session_id)
        if stored is None:
            return blob_ids
        # Not every database can be asked for any string, and only a hash can be a blob's id.
        hashes = {name for name in blob_ids if name.isascii() and name.isalnum()}
        unseen = await naming.hidden(self._store.journal, stored.ref.key, hashes, shown)
        return unseen | (blob_ids - hashes)


def _shown_updates(response: bytes) -> pb.ConverseResponse:
    return shown(pb.ConverseResponse.FromString(response))


def _stored_files(message: Message) -> list[pb.Attachment]:
    return [file for _, file in parts.find(message, pb.Attachment) if file.blob_id]
