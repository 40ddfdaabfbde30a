"""Shows what the model would be given next."""

from sojourn import v1 as pb
from sojourn_server.api.paging import fitting
from sojourn_server.core import checks, inputs, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.clipping import MAX_MESSAGE_BYTES, clip
from sojourn_server.core.machine import Machine
from sojourn_server.core.session import following
from sojourn_server.effects.generation import Generation, Generations
from sojourn_server.effects.history import History
from sojourn_server.effects.model import whole_prompt
from sojourn_server.engine.facts import FactFinder
from sojourn_server.memory import Claim, Pool
from sojourn_server.shares import TENANT
from sojourn_server.slices import sliced
from sojourn_server.store import Store


class Inspection:
    def __init__(
        self, generations: Generations, store: Store, facts: FactFinder, pool: Pool
    ) -> None:
        self._pool = pool
        self._generations = generations
        self._store = store
        self._facts = facts

    async def list_tools(self, actor: Actor, request: pb.ListToolsRequest) -> pb.ListToolsResponse:
        stored, state = await self._store.read(actor.tenant, request.session_id)
        policy = (generation := self._generations.current).code.policy().for_tenant(actor.tenant)
        checks.configured_agent(policy, state.agent.name)
        if not (is_ahead := await self._facts.is_ahead(state, generation)):
            state = following.as_of_next_call(policy, state)
        outset = await self._facts.outset(stored.ref, state, generation, is_ahead=is_ahead)
        policy = policy.after(state.outset, outset)
        options = state.active.options if state.active else pb.TurnOptions()
        return pb.ListToolsResponse(tools=fitting(policy.offered(state, options)))

    async def preview_update(
        self, actor: Actor, request: pb.PreviewUpdateRequest
    ) -> pb.PreviewUpdateResponse:
        stored, state = await self._store.read(actor.tenant, request.session_id)
        update = inputs.Submit(actor, pb.Command(update_agent=request.update))
        (machine := Machine(*stored.ref.name)).load(state)
        with self._generations.current as generation:
            facts = await self._facts.find(stored.ref, machine.lookup([update]), generation)
            before = following.settled(facts.policy, state)
            rehearsed = await sliced(machine.rehearse, update, facts)
        after = following.settled(facts.policy, rehearsed.state)
        return pb.PreviewUpdateResponse(changes=after != before)

    async def preview_request(
        self, actor: Actor, request: pb.PreviewRequestRequest
    ) -> pb.PreviewRequestResponse:
        with self._pool.claim(actor.tenant) as claim, self._generations.current as generation:
            return await self._preview(actor, request, claim, generation)

    async def _preview(
        self, actor: Actor, request: pb.PreviewRequestRequest, claim: Claim, generation: Generation
    ) -> pb.PreviewRequestResponse:
        stored, state = await self._store.read(actor.tenant, request.session_id)
        ref, journal, preview = stored.ref, self._store.journal, inputs.PreviewRequest(request)
        (machine := Machine(*ref.name)).load(state)
        facts = await self._facts.find(ref, machine.lookup([preview]), generation)
        rehearsed = await sliced(machine.rehearse, preview, facts)
        ((_, call),) = rehearsed.answers
        events = [*await journal.at(ref.key, call.selection.seqs), *rehearsed.events]
        history = History(journal, ref.key, rehearsed.blobs)
        history.note([views.previewed(e) for e in events if e.seq in call.selection.seqs], state)
        if generation.many_tenants:
            TENANT.set(actor.tenant)
        await history.make_room(claim, call.selection.seqs)
        prompt, *_ = await whole_prompt(generation.code, call, history)
        body_json = (await sliced(generation.models.render, prompt)).decode()
        response = pb.PreviewRequestResponse(
            model=prompt.profile.model, body_json=body_json[: 4 * MAX_MESSAGE_BYTES]
        )
        response.refused_tools[:] = generation.models.refused_tools(prompt)
        response.clipped = await sliced(clip, response, 3 * MAX_MESSAGE_BYTES)
        return response
