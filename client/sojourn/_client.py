"""AsyncClient, whose methods the blocking `sojourn.Client` also runs."""

import contextlib
import datetime
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, ClassVar, Self, TypedDict, Unpack

from sojourn import _io
from sojourn import v1 as pb
from sojourn._connection import Backoff, Connection
from sojourn._endpoint import Endpoint, Tls
from sojourn._errors import SojournError, UnavailableError, config_refused, invalid
from sojourn._history import History, history_messages
from sojourn._listing import (
    ListOptions,
    SearchOptions,
    SearchPage,
    SessionPage,
    list_request,
    matches,
    search_request,
    time_range,
)
from sojourn._messages import (
    AgentOptions,
    Secrets,
    agent_spec,
    build,
    new_id,
    optional_json,
    seconds_of,
    secret_values,
    time_limit,
)
from sojourn._remote import Remote
from sojourn._session import AsyncSession
from sojourn._token import Token, TokenSource
from sojourn._tools import Tools, by_name, definitions
from sojourn._workflow import AsyncWorkflow
from sojourn.durations import Duration

DEFAULT_ADDRESS = "127.0.0.1:50051"
_PIECE_BYTES = 1024 * 1024


class ClientOptions(TypedDict, total=False):
    token: TokenSource
    tls: bool | Tls
    allow_cleartext_token: bool
    timeout: Duration | None
    reconnect_timeout: Duration


class AsyncClient:
    """A connection to a Sojourn server, for one event loop. It connects on first use.

    `token` is a string, or a function, sync or async, that is asked again when its token expires.
    `tls` is True, or a Tls with the paths of certificates. Without it a `token` goes to loopback
    only, unless `allow_cleartext_token` is set. `timeout` bounds each single request, not a turn.
    Once the server has been reached, an operation outlasts its absence for `reconnect_timeout`.
    """

    _io_class: ClassVar[type[_io.IO]] = _io.AsyncIO

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: TokenSource = None,
        tls: bool | Tls = False,
        allow_cleartext_token: bool = False,
        timeout: Duration | None = 60,
        reconnect_timeout: Duration = 60,
    ) -> None:
        endpoint = Endpoint(address, tls, guards_token=bool(token) and not allow_cleartext_token)
        patience = time_limit(timeout), seconds_of("reconnect_timeout", reconnect_timeout)
        io = self._io_class(endpoint)
        self._connection = Connection(io, address, Token(token), *patience)

    def session(
        self,
        id: str | None = None,
        *,
        tools: Tools | None = None,
        metadata: Mapping[str, str] | None = None,
        owner: str | None = None,
        annotations: Mapping[str, str] | None = None,
        history: History | None = None,
        **options: Unpack[AgentOptions],
    ) -> AsyncSession:
        """Returns a handle on a session. Nothing is sent until it is used.

        With no `id` it is new. With an `id` alone it must exist. With an `id` and any setting,
        such as `agent="default"`, it is created if it is missing; one that exists keeps its own
        settings (see `update`), and only its client `tools` are replaced. It is refused with
        SESSION_MISMATCH if it has another `owner` or other `metadata`, or never had this `agent`.

        `history` is the conversation so far, as `[{"role": "user", "content": ...}, ...]`. It is
        sent once. A session that exists must have been created with the same arguments.
        """
        if id == "":
            raise invalid("a session id cannot be empty: leave it out for a new session")
        named = None if tools is None else by_name(tools)
        agent = agent_spec(options)
        request = build(
            pb.CreateSessionRequest,
            session_id=id or new_id(),
            agent=agent,
            metadata=metadata,
            owner=_owner(owner),
            annotations=annotations,
        )
        request.agent.client_tools.extend(definitions(named))
        request.history.extend(history_messages(history))
        described = any(
            setting is not None
            for setting in (tools, metadata, owner, annotations, history, *options.values())
        )
        creation = request if id is None or described else None
        remote = Remote(self._connection, request.session_id, named, agent, creation)
        return AsyncSession(remote, options.get("output"))

    def list_sessions(self, **options: Unpack[ListOptions]) -> AsyncIterator[pb.Session]:
        """Yields the sessions that pass every filter given, newest first.

        The filters are a `status`, the labels in `metadata`, an `owner`, the present `agent`,
        `with_loops`, `workflows`, and being a child of the session whose id is `parent`.
        `since` is the earliest last activity and `until` bounds the creation, each as in `usage`.
        `failure` is the reason of a turn that failed between them, or "any". `feedback` is
        "good", "bad" or "any".

        An owner's sessions come by activity unless `order` is "creation", and are `brief` unless
        `full` is set.
        """
        return self._connection.pages("ListSessions", list_request(options), "sessions")

    async def session_page(
        self, *, page_size: int = 20, page_token: str | None = None, **options: Unpack[ListOptions]
    ) -> SessionPage:
        """Returns one page of `list_sessions`. Give its token, with the same options, for the next.

        Only an empty token marks the end: a page before that may be short.
        """
        request = list_request(options)
        request.MergeFrom(
            build(pb.ListSessionsRequest, page_size=page_size, page_token=page_token or "")
        )
        page = await self._connection.ask("ListSessions", request)
        return SessionPage(list(page.sessions), page.next_page_token)

    def search_sessions(
        self, query: str, **options: Unpack[SearchOptions]
    ) -> AsyncIterator[pb.SessionMatch]:
        """Yields the sessions in which one message holds all of these words, newest first.

        Each match has the brief `session` and its newest `hit`. Only text that was written between
        `since` and `until` counts, and with a `role` only that role's. The other filters are those
        of `list_sessions`. A damaged session is left out, with a warning in the log.
        """
        return matches(self._connection, search_request(query, options))

    async def search_page(
        self,
        query: str,
        *,
        page_size: int = 20,
        page_token: str | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchPage:
        """Returns one page of `search_sessions`. Give its token, with the same query, for the next.

        Only an empty token marks the end: a page before that may hold nothing.
        """
        request = search_request(query, options)
        request.MergeFrom(
            build(pb.SearchSessionsRequest, page_size=page_size, page_token=page_token or "")
        )
        page = await self._connection.ask("SearchSessions", request)
        return SearchPage(list(page.matches), page.next_page_token, list(page.damaged_session_ids))

    async def watch_sessions(
        self, cursor: str = "", *, with_waits: bool = False
    ) -> AsyncGenerator[pb.WatchSessionsResponse, None]:
        """Yields batches of the `sessions` that begin to wait, pause or finish a turn.

        It starts with the oldest change, or after the batch that had this `cursor`, and goes on
        until it is closed. `with_waits` leaves out the sessions that have no wait now, and adds an
        empty batch with `caught_up` once the earlier changes have all come.
        """
        connection, backoff = self._connection, Backoff(self._connection)
        while True:
            request = build(pb.WatchSessionsRequest, cursor=cursor, with_waits=with_waits)
            call = await connection.open("WatchSessions", request)
            try:
                while (batch := await call.read()) is not None:
                    connection.reached, cursor = True, batch.cursor
                    backoff.reset()
                    if batch.sessions or batch.caught_up:
                        yield batch
                raise UnavailableError("the server ended the stream")
            except SojournError as error:
                await backoff.pause(error)
            finally:
                call.cancel()

    async def get_session(self, id: str) -> pb.Session:
        """Reads a session without waking it."""
        return await self.session(id).info()

    async def delete_session(self, id: str) -> None:
        """Stops a session's work and erases all that it stored."""
        await self.session(id).delete()

    async def erase(
        self,
        *,
        owner: str | None = None,
        metadata: Mapping[str, str] | None = None,
        dry_run: bool = False,
    ) -> pb.EraseResponse:
        """Erases the sessions and memories of one owner or one label, and says which."""
        if (owner is not None) + len(metadata or {}) != 1:
            raise invalid("give either an owner, or metadata with one label")
        labels = (build(pb.Label, key=key, value=value) for key, value in (metadata or {}).items())
        selector: dict[str, Any] = {"owner": owner, "label": next(labels, None)}
        request = build(pb.EraseRequest, dry_run=dry_run, **selector)
        erased: pb.EraseResponse = await self._connection.ask_patiently("Erase", request)
        return erased

    async def import_session(
        self, file: str | os.PathLike[str] | IO[bytes], *, id: str | None = None
    ) -> AsyncSession:
        """Creates a session from an export, under its exported id or this one.

        It is not tried again after a lost connection, and leaves the whole session or nothing.
        """
        self._connection.check_open()
        first = build(pb.ImportSessionRequest, session_id=id or "")
        with contextlib.ExitStack() as stack:
            if isinstance(file, str | os.PathLike):
                file = stack.enter_context(Path(file).open("rb"))
            first.data = await self._connection.io.invoke(lambda: file.read(_PIECE_BYTES))
            imported = await self._connection.upload(_pieces(first, file))
        return self.session(imported.id)

    async def start_workflow(
        self,
        name: str,
        input: Any = None,
        *,
        id: str | None = None,
        metadata: Mapping[str, str] | None = None,
        owner: str | None = None,
        secrets: Secrets = None,
    ) -> AsyncWorkflow:
        """Opens an instance of a workflow in the server's config. `input` is a JSON value.

        A repeat with the same `id` and arguments, from any process, gets the same instance.
        """
        workflow = self.workflow(new_id() if id is None else id)
        request = build(
            pb.StartWorkflowRequest,
            name=name,
            input_json=optional_json("input", input),
            session_id=workflow.id,
            metadata=metadata,
            owner=_owner(owner),
            secrets=secret_values(secrets),
        )
        await self._connection.ask("StartWorkflow", request)
        return workflow

    def workflow(self, id: str) -> AsyncWorkflow:
        """Returns a handle on an instance that was started earlier. This sends nothing."""
        if not id:
            raise invalid("a workflow's id cannot be empty")
        return AsyncWorkflow(Remote(self._connection, id, None, pb.AgentSpec(), None))

    def memories(self, scope: str = "") -> AsyncIterator[pb.Memory]:
        """Yields what agents remember, oldest first.

        A scope is "session/ID", "owner/OWNER", "agent/NAME" or "metadata/KEY/VALUE". The default
        is all.
        """
        request = build(pb.ListMemoriesRequest, scope=scope)
        return self._connection.pages("ListMemories", request, "memories")

    async def delete_memories(self, *, id: str | None = None, scope: str | None = None) -> int:
        """Erases one memory or all of one scope, and returns how many."""
        if (id is None) == (scope is None):
            raise invalid("give exactly one of id and scope")
        request = build(pb.DeleteMemoriesRequest, id=id, scope=scope)  # type: ignore[arg-type]
        return int((await self._connection.ask("DeleteMemories", request)).deleted)

    def usage(
        self,
        by: str | Iterable[str] = (),
        *,
        since: datetime.date | None = None,
        until: datetime.date | None = None,
        tenant: str | None = None,
        owner: str | None = None,
        agent: str | None = None,
        model: str | None = None,
    ) -> AsyncIterator[pb.UsageTotal]:
        """Yields the totals of model calls: one for each value of the keys `by`, or one in all.

        The keys are "tenant", "owner", "day", "agent", "model" and "purpose". Days are in UTC, and
        so is a datetime with no zone. A date as `until` is the last day that counts.
        """
        request = build(
            pb.ListUsageRequest,
            by=[by] if isinstance(by, str) else list(by),
            **time_range(since, until),
            tenant=tenant,
            owner=owner,
            agent=agent,
            model=model,
        )
        return self._connection.pages("ListUsage", request, "totals")

    async def deliver_due(self, max_sessions: int = 0) -> pb.DeliverDueResponse:
        """Starts the timed work that is due, for a server whose own scheduler is off."""
        request = build(pb.DeliverDueRequest, max_sessions=max_sessions)
        delivered: pb.DeliverDueResponse = await self._connection.ask("DeliverDue", request)
        return delivered

    async def reload_config(self, *, this_node_only: bool = False) -> pb.ReloadConfigResponse:
        """Has every node read its config again. Raises ConfigRefusedError if one finds faults."""
        request = build(pb.ReloadConfigRequest, this_node_only=this_node_only)
        answer: pb.ReloadConfigResponse = await self._connection.ask_patiently(
            "ReloadConfig", request
        )
        if any(node.faults for node in answer.nodes):
            raise config_refused(answer)
        return answer

    async def close(self) -> None:
        """Hangs up. Turns go on at the server."""
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _owner(owner: str | None) -> str:
    if owner == "":
        raise invalid("an owner cannot be empty: leave it out for a session that is nobody's")
    return owner or ""


def _pieces(first: pb.ImportSessionRequest, file: IO[bytes]) -> Iterator[pb.ImportSessionRequest]:
    yield first
    while data := file.read(_PIECE_BYTES):
        yield pb.ImportSessionRequest(data=data)
