"""Erases a session, and all the sessions under it."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core.authority import Actor
from sojourn_server.core.delegation import exchange
from sojourn_server.core.inputs import Delete
from sojourn_server.effects.scene import Deliverer
from sojourn_server.engine.session import LiveSession
from sojourn_server.engine.watch import Until
from sojourn_server.errors import Code, Fault, moved, not_found
from sojourn_server.providers.builtin.own_folders import OwnFolders
from sojourn_server.store import Damaged, SessionRef, Store, Stored, StoreError

_FOLDER_SWEEP_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Expiry:
    """Marks a deletion as retention's, which keeps the memories that a session shares."""

    at_seq: int | None = None
    """Where set, the session is deleted only if that is still its newest event."""


class Eraser:
    def __init__(
        self,
        store: Store,
        session: Callable[[str, str], LiveSession],
        deliver: Deliverer,
        rouse: Callable[[str, list[str]], None],
        folders: OwnFolders,
    ) -> None:
        self._rouse = rouse
        self._folders = folders
        self._journal = store.journal
        self._directory = store.directory
        self._session = session
        self._deliver = deliver
        self._sweeper = store.sweeper
        self._leases = store.leases
        self._authors = store.authors
        self._spending = store.spending

    async def delete(
        self,
        tenant: str,
        session_id: str,
        *,
        by_parent: bool = False,
        expiry: Expiry | None = None,
        by: Actor | None = None,
    ) -> None:
        key = await self.remove(tenant, session_id, by_parent=by_parent, expiry=expiry, by=by)
        await self._sweeper.sweep(key, scrub=not by_parent)

    async def remove(
        self,
        tenant: str,
        session_id: str,
        *,
        by_parent: bool,
        expiry: Expiry | None = None,
        by: Actor | None = None,
    ) -> int:
        """Removes a session after all that is under it, so that a crash leaves no orphan.

        It gives the key, which the caller must have swept.
        """
        session = self._session(tenant, session_id)
        with Until(session, lambda *_: None), self._stilled(session) as afterwards:
            readable = await self._woken_for_deletion(session, by_parent=by_parent)
            async with session.exclusive():
                if by_parent and not any(await self._directory.find(tenant, session_id)):
                    # A late copy of its assignment must not create a child for a deleted parent.
                    session.forget()
                    await self._directory.bury(session.ref)
                stored = await self._directory.get(tenant, session_id)
                if expiry and expiry.at_seq not in (None, stored.last_seq):
                    raise Fault(Code.ABORTED, "SESSION_CHANGED", "the session has changed")
                if by and by.is_end_user and await self._is_held(stored):
                    by.require("deleting a session that an operator has paused", "admin")
                at_work: Collection[str] = ()
                with contextlib.suppress(Damaged):
                    if readable:
                        state = await self._journal.state(stored)
                        # An order on its way could still create a child that the state has dropped.
                        at_work = {*state.children, *state.outboxes, *state.strays}
                        if not by_parent:
                            exchange.check_released(state)
                cut = session.effects.tabs.end_all(afterwards)
                session.forget()
                await session.effects.cleaned_up()
                try:
                    for child_id in {*at_work, *await self._directory.children(stored.ref)}:
                        await self._delete_child(tenant, child_id, expired=expiry is not None)
                    kept = await self._authors.outlive(stored.ref) if expiry else []
                    if session.retired:
                        # The lease was lost meanwhile, and another node may be writing to it.
                        raise moved()
                    await self._directory.erase(stored.ref, kept, self._spending(stored.ref, cut))
                except Exception:
                    # The session lives on, so its work must too.
                    session.reload()
                    raise
                session.machine.deleted = True
                session.dismiss(not_found(session_id, deleted=True))
                # A reader that has stalled must not keep its place and its forks' budget taken.
                session.watchers.clear()
        await self._folders.remove(tenant, [session_id])
        return stored.ref.key

    @contextlib.contextmanager
    def _stilled(self, session: LiveSession) -> Iterator[contextlib.ExitStack]:
        """Waking begins again what a crash has cut. None of that may run, unless it lives on."""
        was_awake = session.machine.awake
        with session.effects.held_back(), contextlib.ExitStack() as stack:
            try:
                yield stack
            except BaseException:
                if not was_awake and (state := session.machine.state):
                    self._rouse(session.ref.tenant, list(state.children))
                raise

    async def _is_held(self, stored: Stored) -> bool:
        """Whether an operator has paused it, or any session that would go with it."""
        with contextlib.suppress(Damaged):
            pause = (await self._journal.state(stored)).pause
            # A checkpoint holds one turn, which its user could as well cancel.
            if pause is not None and not (pause.by_user or pause.checkpoint):
                return True
        for child_id in await self._directory.children(stored.ref):
            child, _ = await self._directory.find(stored.ref.tenant, child_id)
            if child and await self._is_held(child):
                return True
        return False

    async def remove_asleep(self, refs: Sequence[SessionRef]) -> list[SessionRef]:
        """Removes in one commit, and without waking them, those that have no work and no child.

        It gives them, and the caller must have them swept. They are topmost, and oldest first.
        """
        async with contextlib.AsyncExitStack() as stack:
            held = {}
            for ref in refs:
                session = self._session(*ref.name)
                await stack.enter_async_context(session.exclusive())
                if not (session.busy or session.watchers):
                    held[ref] = session
            # One that another node holds is left for `remove`.
            claims = (session.lease() for session in held.values() if not session.leased)
            await asyncio.gather(*claims, return_exceptions=True)
            if not (asleep := await self._directory.asleep([r for r in held if held[r].leased])):
                return []
            if any(held[ref].retired for ref in asleep):
                raise moved()
            for ref in asleep:
                held[ref].forget()
            await self._directory.erase_all(asleep)
            for ref in asleep:
                held[ref].machine.deleted = True
                held[ref].dismiss(not_found(ref.id, deleted=True))
        await self._folders.remove(asleep[0].tenant, [ref.id for ref in asleep])
        return asleep

    async def forestall(self, session: LiveSession) -> bool:
        """Keeps a session that does not exist from ever doing so. Says whether it never did."""
        async with session.exclusive():
            if (await session.state()).last_seq:
                return False
            if session.machine.deleted:
                return await self._directory.is_forestalled(session.ref)
            session.forget()
            await self._directory.forestall(session.ref)
            return True

    async def keep_removing_folders(self) -> None:
        """Finishes the deletions that a crash cut short, or that another node made."""

        async def is_deleted(tenant: str, session_id: str) -> bool:
            return (await self._directory.find(tenant, session_id))[1]

        while True:
            await self._folders.remove_deleted(is_deleted)
            await asyncio.sleep(_FOLDER_SWEEP_SECONDS)

    async def _delete_child(self, tenant: str, child_id: str, *, expired: bool) -> None:
        order = pb.DeliverRequest(tenant=tenant, session_id=child_id, delete=True, expired=expired)
        try:
            await self._deliver(order)
        except Fault as fault:
            if fault.code != Code.NOT_FOUND:
                raise

    async def _woken_for_deletion(self, session: LiveSession, *, by_parent: bool) -> bool:
        """Gives False for a damaged journal, which can be deleted all the same."""
        try:
            await session.ask(Delete(by_parent))
        except StoreError:
            # Waking can need a commit, which a full disk refuses. Deleting needs only the lease.
            if not session.leased:
                raise
            self._leases.check()
            # A deletion that cannot be written must not stop the session's work.
            await self._sweeper.check_room()
        except Fault as fault:
            unreadable = fault.code in (Code.INTERNAL, Code.DATA_LOSS)
            if not unreadable and not (by_parent and fault.code == Code.NOT_FOUND):
                raise
            return False
        return True
