"""Creates a session and its descendants from a file, one journal at a time.

Each descendant is written whole, with its first round, and stays staged. The topmost session's
first round comes last, and its commit makes them all visible.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.api.archive import MAX_SESSIONS, Decoder, Entry, Header, bad_export
from sojourn_server.api.journal_copy import Copied, JournalCopier, Room, taking_up
from sojourn_server.api.transfer import Transfers
from sojourn_server.core import checks, inputs
from sojourn_server.core.authority import Actor
from sojourn_server.core.delegation.renaming import Renaming
from sojourn_server.core.delegation.ties import Source
from sojourn_server.core.session.budgets import Charge
from sojourn_server.core.state import State
from sojourn_server.core.units import add_usage, subtract_usage
from sojourn_server.engine.host import Host
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import Budget
from sojourn_server.store import Damaged, SessionRef, Store
from sojourn_server.text import quoted

_MAX_DEPTH = 32


@dataclass(slots=True)
class _Ancestor:
    """What the sessions under it are checked against."""

    old_id: str
    new_id: str
    last_seq: int
    reports: dict[str, tuple[int, pb.Usage]]
    """By child at work, the number and the usage of the last report that was taken."""

    @classmethod
    def of(cls, old_id: str, new_id: str, state: State) -> "_Ancestor":
        reports = {name: (each.last_report, each.usage) for name, each in state.children.items()}
        return cls(old_id, new_id, state.last_seq, reports)


@dataclass(slots=True)
class _Tree:
    importer: Actor
    top: SessionRef
    renaming: Renaming
    awaited: set[str]
    """The old ids of the descendants that the header names, and that have not come yet."""
    line: list[_Ancestor] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    to_wake: list[str] = field(default_factory=list)
    with_folders: list[str] = field(default_factory=list)
    """The new ids of the instances whose folders may have been copied."""
    unreported: dict[str, pb.Usage] = field(default_factory=dict)
    """By budget, what children have spent that its session has not heard of."""

    def taking(self, entry: Entry, *, with_parent: bool) -> inputs.Import:
        present = self.renaming.present
        return inputs.Import(
            Source(entry.session_id, entry.keys, with_parent, present, self.importer)
        )


class Imports:
    def __init__(self, host: Host, store: Store, transfers: Transfers, budget: Budget) -> None:
        self._host = host
        self._store = store
        self._transfers = transfers
        self._budget = budget

    async def import_session(
        self,
        actor: Actor,
        first: pb.ImportSessionRequest,
        rest: AsyncIterator[pb.ImportSessionRequest],
    ) -> pb.ImportSessionResponse:
        if not __debug__:
            why = "the server runs under python -O, but the fold's assertions must check an export"
            raise Fault(Code.FAILED_PRECONDITION, "ASSERTIONS_OFF", why)
        # Its frames wait for room among requests, so what it keeps of them counts as work.
        with self._budget.work.claim(actor.tenant) as claim:
            room = Room(claim)
            decoder = Decoder(first.data, (request.data async for request in rest), room.make)
            header = await decoder.header()
            checks.check_name("session_id", session_id := first.session_id or header.session_id)
            async with self._staged(actor, session_id, header) as tree:
                copier = JournalCopier(self._store, decoder, room, tree.renaming)
                session = await self._import(tree, header, copier)
        return pb.ImportSessionResponse(session=session)

    @contextlib.asynccontextmanager
    async def _staged(self, actor: Actor, session_id: str, header: Header) -> AsyncIterator[_Tree]:
        async with self._transfers.staged(actor.tenant, session_id) as top:
            renaming = Renaming(header.session_id, top.id, top.key)
            tree = _Tree(actor, top, renaming, {*header.descendants})
            try:
                yield tree
            except BaseException:
                await asyncio.shield(self._sweep(tree))
                raise
            finally:
                # A commit that reports failure may have landed. If not, nobody is there to wake.
                self._host.wake(actor.tenant, tree.to_wake)

    async def _sweep(self, tree: _Tree) -> None:
        await self._store.sweeper.sweep_each(tree.keys)
        if tree.with_folders and not (await self._store.directory.find(*tree.top.name))[0]:
            await self._host.folders.remove(tree.top.tenant, tree.with_folders)

    async def _import(self, tree: _Tree, header: Header, copier: JournalCopier) -> pb.Session:
        tree.renaming.add(header.descendants)
        top = copied = await self._copy_in(tree, tree.top, header, copier)
        while (entry := copied.next_entry) is not None:
            try:
                copied = await self._import_child(tree, entry, copier)
            except Fault as fault:
                message = f"{fault.failure.message} (in the child {quoted(entry.session_id)})"
                raise Fault(fault.code, fault.reason, message) from None
        if tree.awaited:
            raise bad_export(f"it lacks the child {quoted(min(tree.awaited))}")
        taken = tree.taking(header, with_parent=False)
        charges = [
            Charge(name, pb.AgentSpec(), cost, None) for name, cost in tree.unreported.items()
        ]
        more = self._store.budgets.writes(tree.top.tenant, tree.top.key, charges)
        with taking_up():
            return await self._transfers.unveil(
                tree.top, top.state, taken, top.memories, tree.keys, more
            )

    async def _copy_in(
        self, tree: _Tree, ref: SessionRef, entry: Entry, copier: JournalCopier
    ) -> Copied:
        tree.renaming.add(entry.unborn)
        if len(tree.renaming.present) > MAX_SESSIONS or len(tree.line) > _MAX_DEPTH:
            raise bad_export(f"it has more than {MAX_SESSIONS} sessions or {_MAX_DEPTH} levels")
        copied = await copier.copy(ref, entry.session_id)
        tree.line.append(_Ancestor.of(entry.session_id, ref.id, copied.state))
        # A file can name any original, so only a token that reaches all of them gets its folders.
        flow = copied.state.workflow
        may_copy = flow and flow.may_go_on and tree.importer.agents is None
        if may_copy and await self._has_original(ref, entry.session_id):
            await self._copy_folders(tree, entry.session_id, ref.id)
        return copied

    async def _has_original(self, ref: SessionRef, original_id: str) -> bool:
        """A file from another server often gets a new id because its own is in use here."""
        stored, _ = await self._store.directory.find(ref.tenant, original_id)
        if stored is None:
            return False
        try:
            firsts = [await self._store.journal.at(key, [1]) for key in (ref.key, stored.ref.key)]
        except Damaged:
            return False
        return [event.time for event in firsts[0]] == [event.time for event in firsts[1]]

    async def _copy_folders(self, tree: _Tree, original_id: str, session_id: str) -> None:
        tree.with_folders.append(session_id)
        try:
            if not await self._host.folders.copy(tree.top.tenant, original_id, session_id):
                tree.with_folders.pop()
        except OSError as error:
            cause = error.strerror or "some of its files cannot be read or written"
            message = f"the folder of the instance {quoted(original_id)} cannot be copied: {cause}"
            raise Fault(Code.FAILED_PRECONDITION, "FOLDER_NOT_COPIED", message) from None

    async def _import_child(self, tree: _Tree, entry: Entry, copier: JournalCopier) -> Copied:
        while tree.line and tree.line[-1].old_id != entry.parent_id:
            tree.line.pop()
        if not tree.line or entry.session_id not in tree.awaited:
            raise bad_export("a child is out of place")
        tree.awaited.remove(entry.session_id)
        directory, above = self._store.directory, list(tree.line)
        ref = SessionRef(directory.new_key(), tree.top.tenant, tree.renaming.of(entry.session_id))
        tree.keys.append(ref.key)
        await directory.stage(ref)
        copied = await self._copy_in(tree, ref, entry, copier)
        _join(tree, ref.id, copied.state, above)
        await self._store.memories.copy(ref, copied.memories)
        taken = tree.taking(entry, with_parent=True)
        with taking_up():
            listing = await self._host.adopt_unseen(ref, copied.state, taken)
        await self._store.meter.check(ref.tenant)
        if listing.needs_server or listing.due_ms is not None:
            tree.to_wake.append(ref.id)
        return copied


def _join(tree: _Tree, child_id: str, state: State, above: list[_Ancestor]) -> None:
    """Refuses a child that would deafen its parent, or speak to a session outside the tree."""
    parent, link = above[-1], state.link
    if link is None or list(link.parent.ancestors) != [each.new_id for each in above]:
        raise bad_export("a child's journal names another parent")
    last_report, reported = parent.reports.get(child_id, (0, None))
    if max(link.order, link.answer.number) > parent.last_seq or last_report > state.last_seq:
        raise bad_export("a child and its parent are not from the same moment")
    if reported is not None:
        unreported = subtract_usage(state.usage, add_usage(link.usage_before, reported))
        for name in state.restrictions.budgets if unreported.ByteSize() else ():
            if name in tree.renaming.new_budgets:
                tree.unreported[name] = add_usage(tree.unreported.get(name, pb.Usage()), unreported)
