"""The limits of end users, tenants and the node. They refuse new work, and hold back the rest."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator

from sojourn import v1 as pb
from sojourn_server.access.meters import PLACE_DELAY, Buckets, at_limit, exhausted, take_request
from sojourn_server.access.model_quotas import ModelQuotas
from sojourn_server.access.user_quotas import UserQuotas
from sojourn_server.clock import now_ms
from sojourn_server.config import Config
from sojourn_server.config.access import Limits
from sojourn_server.core.authority import Actor
from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.effects import Effect
from sojourn_server.core.loops.planners import AskModelPlanner
from sojourn_server.core.machine import Round
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.workflows.providers import CheckAnswer
from sojourn_server.engine.observers import Observer
from sojourn_server.errors import Fault, Outage
from sojourn_server.memory import USER
from sojourn_server.models.tabs import Tab
from sojourn_server.shares import Places, Slots
from sojourn_server.store import SessionRef, Store

LONGEST_HOLD = 30.0
"""Work waits in memory for a place for so many seconds. Then it is parked, and can hibernate."""
ASSUMED_OUTPUT_TOKENS, ASSUMED_USES = 32_000, 10
FRESH_MS = 50
"""For so long, what a round has read of the quotas also admits the effects that it starts."""


class Quotas(Observer):
    def __init__(self, config: Config, store: Store) -> None:
        self._meter, self._user_bytes = store.meter, store.user_bytes
        self._owed_a_reply: set[tuple[str, str]] = set()
        self._requests = Buckets()
        self._model_quotas = ModelQuotas(store, self._limits)
        self._users = UserQuotas()
        self._streams = Places(0)
        # Every running session counts against new commands. Only one with work of its own holds
        # a place, so a parent never keeps one from the children that it waits for.
        self._running = Places(0)
        self._places = Slots(0, most=self._most_turns)
        self.follow(config)

    def follow(self, config: Config) -> None:
        """Takes the config's limits. What has been used, and what is held, still counts."""
        shared = config.has_many_tenants
        self._defaults = defaults = config.tenant_defaults
        self._tenants = {name: limits.over(defaults) for name, limits in config.tenants.items()}
        self._judges = {name: check.judge for name, check in config.checks.items() if check.judge}
        self._users.follow(defaults, self._tenants)
        self._streams.resize(config.max_streams, shared=shared)
        self._running.resize(config.max_running_turns)
        self._places.resize(config.max_running_turns, shared=shared)

    def take_request(self, actor: Actor) -> None:
        # What an end user is refused costs the tenant nothing.
        if actor.is_end_user:
            self._users.take_request(actor)
        take_request(self._requests, actor.tenant, self._limits(actor.tenant), "tenant")

    @contextlib.contextmanager
    def stream(self, actor: Actor) -> Iterator[None]:
        tenant = actor.tenant
        most, held = self._limits(tenant).max_streams, self._streams.held(tenant)
        if most and held >= most:
            raise at_limit("STREAM_LIMIT", "tenant", most, "open streams")
        if not self._streams.has_room(tenant):
            raise _overloaded("open streams")
        self._streams.take(tenant, holder := object())
        try:
            with self._users.stream(actor) if actor.is_end_user else contextlib.nullcontext():
                yield
        finally:
            self._streams.leave(tenant, holder)

    def spent(self, tenant: str, owner: str) -> Awaitable[Fault | None]:
        return self._model_quotas.refusal(tenant, owner)

    def no_place(self, tenant: str) -> Fault | None:
        running = self._running.held(tenant)
        most = self._most_turns(tenant)
        fits = not (most and running >= most) and self._places.would_fit(tenant, running)
        return None if fits else self._no_place(tenant, running)

    def no_place_for_user(self, tenant: str, owner: str) -> Fault | None:
        return self._users.no_place(tenant, owner)

    async def admit(self, ref: SessionRef, effect: Effect, tab: Tab) -> None:
        """Holds back an effect that asks a model. What it raises is waited out like an outage."""
        if not self._asks_model(effect):
            return
        tab.needs_price |= (in_money := self._model_quotas.limits_money(ref.tenant, tab.owner))
        is_known = abs(now_ms() - tab.within_quota_ms) < FRESH_MS
        spent = None if is_known else await self.spent(ref.tenant, tab.owner)
        if not (spent or self._places.try_to_take(*ref.name)):
            tab.wait_in_line()
            try:
                async with asyncio.timeout(LONGEST_HOLD):
                    await self._places.wait_for(*ref.name)
            except TimeoutError:
                no_place = self._no_place(ref.tenant, self._places.held(ref.tenant))
                no_place.outage = Outage.BUSY
                raise no_place from None
            # Those that went before may have spent the last tokens meanwhile.
            spent = await self.spent(ref.tenant, tab.owner)
        # A message that was accepted gets its reply, even if it has itself filled the store.
        if ref.name in self._owed_a_reply:
            self._owed_a_reply.discard(ref.name)
        else:
            spent = spent or await self._meter.refusal(ref.tenant)
            if tab.user and not spent:
                spent = await self._user_bytes.refusal(ref.tenant, USER.get() or tab.user)
        if in_money and not spent:
            spent = await self._reserve(ref.tenant, effect, tab)
        if spent:
            spent.outage = Outage.DOWN
            raise spent

    async def _reserve(self, tenant: str, effect: Effect, tab: Tab) -> Fault | None:
        """A call's cost is known only at its end, so calls at once would all find room."""
        if not (nanos := await tab.most_nanos(*self._largest_call(effect, tab.context_tokens))):
            return None
        tab.wait_in_line()
        try:
            async with asyncio.timeout(LONGEST_HOLD):
                return await self._model_quotas.reserve(tenant, tab, nanos)
        except TimeoutError:
            problem = "the calls that are under way may spend the rest of the budget"
            (fault := exhausted("COST_QUOTA", problem, PLACE_DELAY)).outage = Outage.BUSY
            raise fault from None

    def _largest_call(self, effect: Effect, context: int) -> tuple[list[str], pb.Usage, list[str]]:
        """The models that the effect may ask, and about the most that it can use."""
        usage = pb.Usage(input_tokens=context, output_tokens=ASSUMED_OUTPUT_TOKENS)
        if isinstance(effect, CheckAnswer):
            names = (pin.provider for pin in (effect.pin, *effect.required))
            return [self._judges[name] for name in names if name in self._judges], usage, []
        if isinstance(effect, Summarise):
            return [effect.profile.model, *effect.fallback_models], usage, []
        assert isinstance(effect, ModelCall | AskModelPlanner)
        prompt = effect.prompt
        usage.input_tokens += prompt.fixed_size // 3
        usage.output_tokens = prompt.profile.max_output_tokens or ASSUMED_OUTPUT_TOKENS
        return (
            [prompt.profile.model, *prompt.fallback_models],
            usage,
            [*prompt.hosted_tools] * ASSUMED_USES,
        )

    def deciding(self, ref: SessionRef, owner: str) -> None:
        # The place is taken at once, or all the sends that found it free would pass together.
        if not self._running.holds(*ref.name):
            self._running.take(*ref.name)
            self._places.try_to_take(*ref.name)
            self._users.note_running(ref, owner)

    def accepted(self, ref: SessionRef, actor: Actor, ack: pb.Ack) -> None:
        if ack.turn:
            self._owed_a_reply.add(ref.name)

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        if decided.listing.status != pb.SESSION_STATUS_RUNNING:
            self.released(ref)
            return
        self._running.take(*ref.name)
        self._users.note_running(ref, decided.state.owner)
        if not decided.state.has_own_work or self._owes_place(ref, decided):
            self._places.leave(*ref.name)

    def released(self, ref: SessionRef) -> None:
        self._owed_a_reply.discard(ref.name)
        self._running.leave(*ref.name)
        self._users.note_stopped(ref)
        self._places.leave(*ref.name)

    def _owes_place(self, ref: SessionRef, decided: Round) -> bool:
        """A session with a long queue goes to the back of the line after each turn."""
        if not (self._places.is_wanted and self._places.holds(*ref.name)):
            return False
        return any(event.HasField("turn_finished") for event in decided.events)

    def _asks_model(self, effect: Effect) -> bool:
        if isinstance(effect, CheckAnswer):
            return any(pin.provider in self._judges for pin in (effect.pin, *effect.required))
        return isinstance(effect, (ModelCall, Summarise, AskModelPlanner))

    def _no_place(self, tenant: str, held: int) -> Fault:
        if (most := self._most_turns(tenant)) and held >= most:
            return at_limit("TURN_LIMIT", "tenant", most, "running turns")
        return _overloaded("running turns")

    def _most_turns(self, tenant: str) -> int | None:
        return self._limits(tenant).max_running_turns

    def _limits(self, tenant: str) -> Limits:
        return self._tenants.get(tenant, self._defaults)


def _overloaded(what: str) -> Fault:
    return exhausted("OVERLOADED", f"the server has no room for more {what}", PLACE_DELAY)
