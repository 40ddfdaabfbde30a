"""Exports a tree of sessions and imports it, as `api/exports.py` and `api/imports.py` do."""

import copy

from sojourn import v1 as pb
from sojourn_server.core import faults, inputs
from sojourn_server.core.calls.idempotency import keys_in_use
from sojourn_server.core.delegation import pauses, ties
from sojourn_server.core.delegation.renaming import Renaming
from sojourn_server.core.state import State
from sojourn_server.errors import Fault
from tests.simulation.session import TENANT, Session


class Moves:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self.runs = {}  # by the origin of a session and a call: the key of each time that it ran
        self.step_runs = {}  # the same, by the origin of an instance and a step or an item
        self._left = 3  # Each copy multiplies the sessions, and so the time that a run takes.
        self.exported = set()  # the sessions of a move, until they are deleted

    def act(self):
        """Copies a tree as it runs, or moves one as the manual says."""
        world = self._world
        if self._left <= 0:
            return
        tops = [each for each in world.stored() if each.disk.listing.parent_id is None]
        if not (tops := [top for top in tops if top.disk.load().children or self._below(top)]):
            return
        top, self._left = self._chance.choice(tops[-2:]), self._left - 1
        if (way := self._chance.random()) < 0.2:
            # The children stay behind, so someone may have to answer for a participant.
            alone = self._import(self._export(top)[:1], is_move=False)
            if alone and alone.view.waits:
                world.network.submit(alone, world.clients.answer_or_cancel(alone.view))
        elif way < 0.5:
            self._import(self._export(top), is_move=False)
        else:
            self.move(top)

    def move(self, top):
        world = self._world
        if not self._pause(top):
            return
        file = self._export(top)
        self.exported = {session.id for session, *_ in file}
        for _ in range(self._chance.randint(0, 4)):
            world.work()
            world.round_all()
        self.exported = set()
        if moved := self._import(file, is_move=True):
            world.trace.append("a moved tree")
            world.erase(top, inputs.Delete())
            world.network.submit(moved, pb.Command(resume={}))

    def act_during_a_tool(self):
        if any(work.kind == "tool_started" for _, work in self._world.unfinished()):
            self.act()

    def _below(self, parent):
        return [each for each in self._world.stored() if each.disk.listing.parent_id == parent.id]

    def _tree(self, top):
        return [top, *(each for child in self._below(top) for each in self._tree(child))]

    def _pause(self, top):
        world = self._world
        world.network.submit(top, pb.Command(pause={}))
        top.post(pauses.PauseChildren(), lambda _: None)
        for _ in range(30):
            world.round_all()
            if not any(pauses.is_on_its_way(each.disk.load()) for each in self._tree(top)):
                break
            world.work()
        else:
            return False
        # The pause does not reach work that a client gave to a child, or that it has resumed.
        tree = self._tree(top)
        is_meddled = any(_is_meddling(event) for each in tree[1:] for event in each.disk.events)
        return top.disk.load().pause is not None and not is_meddled

    def _export(self, top):
        file, world = [], self._world
        for session in self._tree(top):
            state = session.disk.load()
            born = {each.id for each in world.stored()} | world.deleted.keys()
            unborn = [name for name in ties.unconfirmed(state) if name not in born]
            keys = keys_in_use(TENANT, session.id, state)
            file.append((session, copy.deepcopy(session.disk.events), keys, unborn))
        return file

    def _import(self, file, *, is_move):
        world, top = self._world, file[0][0]
        new_id = f"session{world.word()}"
        renaming, copies = Renaming(top.id, new_id, 0), []
        renaming.add(session.id for session, *_ in file[1:])
        for original, events, keys, unborn in file:
            renaming.add(unborn)
            world.trace += ["an import of an unborn child"] * bool(unborn)
            session, state = Session(world, renaming.of(original.id) if copies else new_id), State()
            for event in events:
                renaming.apply(event)
                faults.salvage(state, event)
                if event.HasField("session_created") or event.HasField("session_forked"):
                    renaming.note_budget(original.id, session.id, state)
            if state.unsound:
                return None
            session.origin = original.origin if is_move else session.id
            session.copied, session.disk.blobs = len(events), dict(original.disk.blobs)
            session.disk.append(events)
            source = ties.Source(original.id, keys, bool(copies), renaming.present)
            copies.append((session, inputs.Import(source)))
        world.trace.append(f"a copy of the tree of {top.id} as {new_id}")
        world.sessions |= {session.id: session for session, _ in copies}
        for session, _ in copies:
            session.checkers.read(session.disk.events)
        if all(self._adopt(*each) for each in reversed(copies)):
            for session, _ in copies[1:]:
                session.restart()
            return world.turn_to(copies[0][0])
        for session, _ in copies:
            del world.sessions[session.id]
        return None

    def _adopt(self, session, item):
        world = self._world
        world.draining = item.source.with_parent
        answer = world.ask(session, item)
        world.draining = False
        return not isinstance(answer, Fault)


def _is_meddling(event):
    return event.actor and event.WhichOneof("kind") not in ("wait_ended", "answer_decided")
