"""Answers the machine's lookups, from the store, the clock, quotas and users' providers."""

import functools
from collections.abc import Awaitable
from typing import Protocol

from sojourn_server.clock import now_ms
from sojourn_server.config.prices import Price
from sojourn_server.core import billing
from sojourn_server.core.facts import MAX_LOADED_BYTES, Facts, Lookup
from sojourn_server.core.session import budgets, following
from sojourn_server.core.shapes import Outset
from sojourn_server.core.state import State
from sojourn_server.effects.first_requests import first_request
from sojourn_server.effects.generation import Generation, Generations
from sojourn_server.engine.outsets import Outsets
from sojourn_server.engine.tails import read_tail
from sojourn_server.engine.wait_endings import ending_of
from sojourn_server.errors import Fault
from sojourn_server.memory import Pool
from sojourn_server.providers import Bindings
from sojourn_server.store import SessionRef, Store, naming

# A cancel may wait behind this, so it is brief.
_BLOB_PATIENCE = 2.0
_BLOB_COPIES = 3


class Quotas(Protocol):
    def spent(self, tenant: str, owner: str) -> Awaitable[Fault | None]:
        """Why no model may be asked for them."""

    def no_place(self, tenant: str) -> Fault | None:
        """Why the tenant may not set one more session running."""

    def no_place_for_user(self, tenant: str, owner: str) -> Fault | None:
        """Why an end user may not set one more of this owner's sessions running."""


class FactFinder:
    def __init__(
        self,
        store: Store,
        generations: Generations,
        bindings: Bindings,
        quotas: Quotas,
        requests: Pool,
    ) -> None:
        self._store = store
        self._requests = requests
        self.generations = generations
        self._outsets = Outsets(store.journal)
        self._bindings = bindings
        self._quotas = quotas

    async def find(self, ref: SessionRef, lookup: Lookup, generation: Generation) -> Facts:
        """The machine must be given these before the next await, while they are still true."""
        journal, relayed = self._store.journal, {}
        for wait_id, command_id in lookup.relayed_ids:
            if key := await self._store.directory.descendant(ref, wait_id.split("/")[:-1]):
                for first in (await journal.first_events(key, {command_id})).values():
                    relayed[wait_id, command_id] = first
        receipts = await journal.first_events(ref.key, ids) if (ids := lookup.command_ids) else {}
        endings = {}
        for wait_id in lookup.ended_wait_ids:
            if ending := await ending_of(self._store, ref, wait_id):
                endings[wait_id] = ending
        tails = {}
        if lookup.rewound_turns:
            state = lookup.state
            for turn in {named or state.last_standing_turn for named in lookup.rewound_turns}:
                if tail := await read_tail(self._store, ref, state, turn):
                    tails[turn] = tail
        sizes = await naming.file_sizes(journal, ref.key, ids) if (ids := lookup.blob_ids) else {}
        blobs = await self._blobs(ref, sizes) if sizes else {}
        sums = {}
        for budget_id in budgets.to_look_up(ref.id, lookup, generation.code.policy()):
            sums[budget_id] = await self._store.budgets.spent(ref.tenant, budget_id)
        is_ahead = self._store.leases.shared and await self.is_ahead(lookup.state, generation)
        no_storage = await self._store.meter.refusal(ref.tenant)
        user_room = (
            await self._store.user_bytes.room(ref.tenant, lookup.user) if lookup.user else None
        )
        spent = await self._quotas.spent(ref.tenant, lookup.owner) if lookup.starts_work else None
        prices = await _prices_of_cut_calls(ref, lookup.state, generation) if lookup.waking else {}
        kept = await self._store.tabs.of(ref.key) if prices else {}
        # This comes last, since an MCP server's instructions can change during any await.
        outset = await self.outset(ref, lookup.state, generation, is_ahead=is_ahead)
        policy = generation.code.policy().for_tenant(ref.tenant)
        facts = Facts(now_ms(), policy, receipts, relayed, sizes, blobs, tails)
        facts.no_storage, facts.budgets, facts.prices = no_storage, sums, prices
        facts.wait_endings, facts.is_ahead, facts.user_room = endings, is_ahead, user_room
        facts.outset, facts.kept_calls = outset, kept
        facts.has_tallies = self._store.tabs.has_tallies
        facts.first_request = functools.partial(
            first_request, generation.models, self._bindings, ref.key
        )
        for pin in lookup.pins:
            barred = policy.barred_judge(lookup.state, pin.provider)
            if problem := barred or self._bindings.problem(pin):
                facts.provider_problems[pin.participant, pin.provider] = problem
            elif self._bindings.admits_all(pin.provider):
                facts.admitting_all.add(pin.provider)
        if lookup.starts_work:
            facts.no_quota, facts.no_place = no_storage or spent, self._quotas.no_place(ref.tenant)
            facts.within_quota = spent is None
            if lookup.owner:
                facts.no_place_for_user = self._quotas.no_place_for_user(ref.tenant, lookup.owner)
            facts.storage_room = self._store.meter.room(ref.tenant)
        return facts

    async def is_ahead(self, state: State, generation: Generation) -> bool:
        """A revision that was rolled back is on no node, so no session keeps it."""
        if not following.may_be_ahead(generation.code.policy(), agent := state.agent, now_ms()):
            return False
        return await self._store.leases.another_runs(agent.name, agent.revision)

    async def outset(
        self, ref: SessionRef, state: State, generation: Generation, *, is_ahead: bool
    ) -> Outset | None:
        """The settings that the session's turn began with, unless they are the config's."""
        if not ((state.active or is_ahead) and state.outset and state.outset.agent):
            return None
        policy = generation.code.policy().for_tenant(ref.tenant)
        if not is_ahead and state.outset == policy.present_outset(state).named:
            return None
        return await self._outsets.read(ref.key, state.outset)

    async def _blobs(self, ref: SessionRef, sizes: dict[str, int]) -> dict[str, bytes]:
        """Gives none where there is no room, and the machine then refuses what names them."""
        blobs, size = {}, sum(sizes.values())
        # The session's task may have been started by any caller.
        with self._requests.claim(ref.tenant, user="") as claim:
            if size <= MAX_LOADED_BYTES and await claim.take(size * _BLOB_COPIES, _BLOB_PATIENCE):
                for blob_id in sizes:
                    if blob := await self._store.journal.blob(ref.key, blob_id):
                        blobs[blob_id] = blob[0]
        return blobs


async def _prices_of_cut_calls(
    ref: SessionRef, state: State, generation: Generation
) -> dict[str, Price | None]:
    cut = billing.cut_by_crash(state, generation.code.policy().for_tenant(ref.tenant))
    return {asked.model: await generation.models.prices.of(asked.model) for _, asked in cut}
