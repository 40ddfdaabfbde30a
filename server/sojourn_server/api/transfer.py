"""Forks, and the staging that they share with imports and histories.

A fork or an import first writes its journal where no reader can find it. The new session's machine
then takes that journal over, and the commit of its first round makes it visible.
"""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Sequence

from sojourn import v1 as pb
from sojourn_server.api.reads import Reads, anchors
from sojourn_server.core import checks, inputs
from sojourn_server.core.authority import Actor
from sojourn_server.core.input import Input
from sojourn_server.core.session import budgets, owner
from sojourn_server.core.session.lifecycle import Original
from sojourn_server.core.state import State
from sojourn_server.core.units import digest, millis
from sojourn_server.engine.host import Host
from sojourn_server.errors import Code, Fault, already_exists, moved
from sojourn_server.store import Commit, SessionRef, Store, Stored
from sojourn_server.store.budgets import sharing
from sojourn_server.store.database import Write
from sojourn_server.store.journal import LAST
from sojourn_server.store.leases import Elsewhere
from sojourn_server.text import quoted


class Transfers:
    def __init__(self, host: Host, store: Store, reads: Reads) -> None:
        self._host = host
        self._store = store
        self._journal = store.journal
        self._directory = store.directory
        self._reads = reads

    @contextlib.asynccontextmanager
    async def staged(
        self, tenant: str, session_id: str, first: Callable[[int], list[Write]] = lambda _: []
    ) -> AsyncIterator[SessionRef]:
        """A journal under construction. Unless the block ends well, nothing of it remains.

        `first` gives more writes to begin with, for its key.
        """
        if any(await self._directory.find(tenant, session_id)):
            raise already_exists(session_id)
        await self._store.meter.check(tenant)
        ref = SessionRef(self._directory.new_key(), tenant, session_id)
        try:
            await self._directory.stage(ref, first(ref.key))
            yield ref
        except BaseException:
            await asyncio.shield(self._store.sweeper.sweep(ref.key))
            raise

    async def unveil(
        self,
        ref: SessionRef,
        state: State,
        first: Input[None],
        remembered: list[pb.Memory],
        below: Sequence[int] = (),
        more: Sequence[Write] = (),
    ) -> pb.Session:
        """The staged sessions `below` it appear in the same commit, which also has `more`."""

        async def append(commit: Commit, writes: list[Write]) -> None:
            await self._directory.unveil(commit, [*writes, *more], below)

        await self._store.memories.copy(ref, remembered)
        try:
            await self._host.session(*ref.name).adopt(ref, state, first, append)
        except Elsewhere:
            # The call cannot go on at another node, since this one has the staged journal.
            raise moved() from None
        return await self._reads.view(await self._directory.get(*ref.name))

    async def fork_session(
        self, actor: Actor, request: pb.ForkSessionRequest
    ) -> pb.ForkSessionResponse:
        checks.check_name("new_session_id", new_id := request.new_session_id or str(uuid.uuid4()))
        checks.check_metadata(request.metadata)
        try:
            return pb.ForkSessionResponse(session=await self._fork(actor, request, new_id))
        except Fault:
            # A repeat finds its fork, also if the first call was still under way when it began.
            existing, _ = await self._directory.find(actor.tenant, new_id)
            if not existing or (await self._journal.state(existing)).origin != digest(request):
                raise
            return pb.ForkSessionResponse(session=await self._reads.view(existing))

    async def _fork(self, actor: Actor, request: pb.ForkSessionRequest, new_id: str) -> pb.Session:
        parent = await self._directory.get(actor.tenant, request.session_id)
        through = await self._fork_point(parent, request)
        size = await self._store.user_bytes.reserve_copy(actor, parent.ref.key, through)
        state = await self._journal.state(parent, through)
        remembered = await self._store.memories.own(parent.ref)
        present = await self._journal.state(parent) if through < parent.last_seq else state
        if request.owner:
            owner.check_may_have(present, request.owner)
        budget_id = budgets.own_id(parent.ref.id, present)
        stored_sum = await self._store.budgets.spent(actor.tenant, budget_id)
        original = Original(present, stored_sum, "configure" in actor.scopes)
        if through < parent.last_seq:
            remembered = [m for m in remembered if millis(m.create_time) <= state.updated_ms]
        shared = [*present.restrictions.budgets, *(() if original.may_configure else [budget_id])]

        def first(key: int) -> list[Write]:
            writes = sharing(actor.tenant, shared, parent.ref.key, key) if shared else []
            return writes + self._store.user_bytes.adding(actor.user, key, size)

        async with self.staged(actor.tenant, new_id, first) as ref:
            await self._directory.copy(parent.ref.key, ref, through)
            # A deletion of the parent meanwhile would have left holes in the copy.
            await self._directory.get(*parent.ref.name)
            await self._journal.check_not_redacted(parent)
            return await self.unveil(ref, state, inputs.Fork(request, original), remembered)

    async def _fork_point(self, parent: Stored, request: pb.ForkSessionRequest) -> int:
        if not request.HasField("anchor"):
            checks.check_cursor("seq", request.seq, parent.last_seq)
            if request.HasField("seq") and not request.seq:
                raise Fault(Code.OUT_OF_RANGE, "CURSOR_PAST_END", "seq counts from 1")
            return request.seq or parent.last_seq
        for anchor in reversed(await anchors(self._journal, parent.ref.key, 0, LAST)):
            if anchor.label == request.anchor and anchor.seq <= parent.last_seq:
                return anchor.seq
        message = f"the session has no anchor {quoted(request.anchor)}"
        raise Fault(Code.NOT_FOUND, "ANCHOR_NOT_FOUND", message)

    async def append(self, commit: Commit) -> None:
        await self._journal.append(commit)
        await self._store.meter.check(commit.ref.tenant)
