"""Fills a store with the server's own core and store, far faster than a client could."""

import asyncio
import itertools
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from benchmarks.script import CHAT, words
from benchmarks.server import Server
from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.config import load
from sojourn_server.core import commands, lifecycle, outcomes, snapshot
from sojourn_server.core.advance import advance
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.runtime.loading import listing_of
from sojourn_server.store import Commit, SessionRef, Store

_SESSIONS_PER_COMMIT = 20_000
_REPLY = "".join(words(CHAT[0]))


def session_id(index: int) -> str:
    """Scattered over the index, as the ids that the server makes up are."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(index)))


class Journal:
    """A session's events, decided by the core with no model behind it."""

    def __init__(
        self, server: Server, labels: Mapping[str, str] | None = None, time_ms: int | None = None
    ) -> None:
        self.draft = Draft(State(), Policy(load(server.config)), time_ms or now_ms())
        lifecycle.create(self.draft, pb.AgentSpec(), labels or {}, b"")

    def submit(self, **kind: Any) -> "Journal":
        """Applies a command, and answers the model call that it leads to."""
        ack = commands.decide(self.draft, pb.Command(id=str(uuid.uuid4()), **kind), "", None)
        assert not ack.HasField("failure"), ack
        advance(self.draft)
        for step in list(self.draft.state.steps):
            reply = pb.AssistantMessage(
                text=_REPLY, finish_reason=pb.FINISH_REASON_STOP, model="bench:fake"
            )
            outcomes.settle(self.draft, step, outcomes.Reply(reply))
            advance(self.draft)
        return self

    def turn(self, text: str = "hi") -> "Journal":
        return self.submit(send={"input": {"text": text}})

    def loop(self, seconds: int) -> "Journal":
        """Starts a loop and runs its first iteration, after which it sleeps."""
        spec = {"input": {"text": "hi"}, "every": {"seconds": seconds}}
        return self.submit(start_loop={"spec": spec | {"limits": {"unlimited": True}}})


async def seed(server: Server, journals: Iterable[Journal]) -> None:
    """Stores each as a hibernated session, the Nth under `session_id(N)`. Journals may repeat."""
    store = await Store.open(load(server.config))
    snapshots: dict[Journal, bytes] = {}

    def append(index: int, journal: Journal) -> asyncio.Future[None]:
        draft, state = journal.draft, journal.draft.state
        if journal not in snapshots:
            snapshots[journal] = snapshot.encode(state)
        commit = Commit(
            SessionRef(store.directory.new_key(), "default", session_id(index)),
            draft.events,
            listing=listing_of(state),
            time_ms=draft.now_ms,
            labels=state.metadata,
            snapshot=snapshots[journal],
        )
        return store.journal.append(commit)

    try:
        appends = itertools.starmap(append, enumerate(journals))
        while group := list(itertools.islice(appends, _SESSIONS_PER_COMMIT)):
            await asyncio.gather(*group)
    finally:
        await store.close()
