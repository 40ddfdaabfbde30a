"""Fills a store with the server's own core and store, far faster than a client could."""

import asyncio
import itertools
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from benchmarks.script import CHAT, words
from benchmarks.server import Server
from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.config import load
from sojourn_server.core import effects, inputs, snapshot, views
from sojourn_server.core.authority import EVERY_SCOPE, Actor
from sojourn_server.core.facts import Facts
from sojourn_server.core.input import Input
from sojourn_server.core.machine import Machine, Round
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.turn.replies import Reply
from sojourn_server.store import Commit, SessionRef, Store

_SESSIONS_PER_COMMIT = 20_000
_ACTOR = Actor("default", "", frozenset(EVERY_SCOPE))
_REPLY = "".join(words(CHAT[0]))


def session_id(index: int) -> str:
    """Scattered over the index, as the ids that the server makes up are."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(index)))


class Journal:
    """A session's events, decided by the core with no model behind it."""

    def __init__(
        self,
        server: Server,
        labels: Mapping[str, str] | None = None,
        time_ms: int | None = None,
        **creation: Any,
    ) -> None:
        self.events: list[pb.Event] = []
        self.facts = Facts(time_ms or now_ms(), Policy(load(server.config)))
        self._machine = Machine("default", "")
        self._machine.load(State())
        self._decide(inputs.Create(pb.CreateSessionRequest(metadata=labels, **creation)))

    def _decide(self, item: Input[Any]) -> Round:
        self._machine.confirm(decided := self._machine.decide([item], self.facts))
        assert not isinstance(refusal := decided.answers[0][1], Exception), refusal
        self.state = decided.state
        self.events += decided.events
        return decided

    def submit(self, **kind: Any) -> "Journal":
        """Applies a command, and answers the model call that it leads to."""
        command = pb.Command(id=str(uuid.uuid4()), **kind)
        for began in self._decide(inputs.Submit(_ACTOR, command)).start:
            reply = pb.AssistantMessage(
                text=_REPLY, finish_reason=pb.FINISH_REASON_STOP, model="bench:fake"
            )
            self._decide(inputs.Settle(began, Reply(reply)))
        return self

    def turn(self, text: str = "hi") -> "Journal":
        return self.submit(send={"input": {"text": text}})

    def failed_turn(self, reason: str) -> "Journal":
        command = pb.Command(id=str(uuid.uuid4()), send={"input": {"text": "hi"}})
        for began in self._decide(inputs.Submit(_ACTOR, command)).start:
            self._decide(inputs.Settle(began, effects.Failed(pb.Failure(reason=reason))))
        return self

    def loop(self, seconds: int) -> "Journal":
        """Starts a loop and runs its first iteration, after which it sleeps."""
        spec = {"input": {"text": "hi"}, "every": {"seconds": seconds}}
        return self.submit(start_loop={"spec": spec | {"limits": {"unlimited": True}}})


async def seed(
    server: Server, journals: Iterable[Journal], without_snapshot: Collection[Journal] = ()
) -> None:
    """Stores each as a hibernated session, the Nth under `session_id(N)`. Journals may repeat."""
    store = await Store.open(load(server.config))
    snapshots: dict[Journal, bytes] = {}

    def append(index: int, journal: Journal) -> asyncio.Future[None]:
        state = journal.state
        if journal not in snapshots:
            snapshots[journal] = snapshot.encode(state)
        commit = Commit(
            SessionRef(store.directory.new_key(), "default", session_id(index)),
            journal.events,
            listing=views.listing_of(state),
            time_ms=journal.facts.now_ms,
            labels=state.metadata,
            card=views.card_of(state),
            snapshot=None if journal in without_snapshot else snapshots[journal],
        )
        return store.journal.append(commit)

    try:
        appends = itertools.starmap(append, enumerate(journals))
        while group := list(itertools.islice(appends, _SESSIONS_PER_COMMIT)):
            await asyncio.gather(*group)
    finally:
        await store.close()
