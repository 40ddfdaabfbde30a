"""Creates sessions, empty or with a history.

A history is written in slices where no reader can find it, as a fork or an import is.
"""

import uuid
from collections.abc import Callable, Iterator

from sojourn import v1 as pb
from sojourn_server.api.reads import Reads
from sojourn_server.api.transfer import Transfers
from sojourn_server.clock import now_ms
from sojourn_server.core import checks, inputs, repeats
from sojourn_server.core.authority import Actor
from sojourn_server.core.facts import Facts
from sojourn_server.core.input import Input
from sojourn_server.core.machine import Machine
from sojourn_server.core.policy import Policy
from sojourn_server.core.session import history
from sojourn_server.core.state import State
from sojourn_server.engine.host import Host
from sojourn_server.errors import Fault, already_exists
from sojourn_server.slices import sliced
from sojourn_server.store import Commit, Store
from sojourn_server.store.slices import SLICE_BYTES, SLICE_ROWS

# A user's message also ends the turn before it, and starts its own.
_EVENTS_PER_PART = 3


class Creation:
    def __init__(
        self,
        host: Host,
        store: Store,
        reads: Reads,
        transfers: Transfers,
        policy: Callable[[], Policy],
    ) -> None:
        self._host = host
        self._store = store
        self._reads = reads
        self._transfers = transfers
        self._policy = policy

    async def create_session(
        self, actor: Actor, request: pb.CreateSessionRequest
    ) -> pb.CreateSessionResponse:
        if request.history:
            return pb.CreateSessionResponse(session=await self._with_history(actor, request))
        session = self._host.session_or_new(actor.tenant, request.session_id)
        try:
            view = await session.ask(inputs.Create(request, actor=actor))
        except Fault as fault:
            deleted = fault.reason == "SESSION_DELETED"
            raise (already_exists(session.ref.id) if deleted else fault) from None
        return pb.CreateSessionResponse(session=view)

    async def _with_history(self, actor: Actor, request: pb.CreateSessionRequest) -> pb.Session:
        checks.check_name("session_id", session_id := request.session_id or str(uuid.uuid4()))
        parts = await sliced(history.tidy, request.history)
        fields = {field.name: value for field, value in request.ListFields()}
        del fields["history"]
        settings = pb.CreateSessionRequest(**fields)
        create = inputs.Create(
            settings, history_digest=await sliced(history.digest_of, request.history)
        )
        try:
            return await self._bring_in(actor.tenant, session_id, [create, *_slices(parts)])
        except Fault:
            # A repeat finds its session, also if the first call was still under way when it began.
            existing, _ = await self._store.directory.find(actor.tenant, session_id)
            state = await self._store.journal.state(existing) if existing else None
            if not (existing and state and repeats.matches(create.origin, state.origin)):
                raise
            return await self._reads.view(existing)

    async def _bring_in(
        self, tenant: str, session_id: str, steps: list[Input[object]]
    ) -> pb.Session:
        machine, facts = (
            Machine(tenant, session_id),
            Facts(now_ms(), self._policy().for_tenant(tenant)),
        )
        machine.load(State())
        async with self._transfers.staged(tenant, session_id) as ref:
            for step in steps:
                decided = await sliced(machine.rehearse, step, facts)
                await self._transfers.append(Commit(ref, decided.events, decided.blobs))
                machine.confirm(decided)
            return await self._transfers.unveil(ref, decided.state, history.TakeUpHistory(), [])


def _slices(parts: list[history.Part]) -> Iterator[history.BringIn]:
    start = size = rows = 0
    for end, part in enumerate(parts, 1):
        size, rows = size + part.size, rows + _EVENTS_PER_PART + len(part.calls)
        if end == len(parts) or size >= SLICE_BYTES or rows >= SLICE_ROWS:
            yield history.BringIn(parts[start:end], is_last=end == len(parts))
            start, size, rows = end, 0, 0
