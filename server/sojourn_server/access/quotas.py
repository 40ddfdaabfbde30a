"""Each tenant's limits, and the node's own. They refuse new work and never stop what runs."""

import contextlib
from collections.abc import Iterator

from sojourn import v1 as pb
from sojourn_server.access.meters import Buckets, Places
from sojourn_server.config import Config
from sojourn_server.config.access import Limits
from sojourn_server.core.authority import Actor
from sojourn_server.core.machine import Round
from sojourn_server.core.units import tokens
from sojourn_server.engine.observers import Observer
from sojourn_server.errors import Code, Fault
from sojourn_server.store import SessionRef

_DAY = 86_400
_LONGEST_DELAY = 365 * _DAY
# This is a guess, since nobody knows when a turn or a stream will end.
_PLACE_DELAY = 1


class Quotas(Observer):
    def __init__(self, config: Config) -> None:
        shared = config.has_many_tenants
        self._defaults = defaults = config.tenant_defaults
        self._tenants = {name: limits.over(defaults) for name, limits in config.tenants.items()}
        self._requests, self._tokens = Buckets(), Buckets()
        self._streams = Places(config.max_streams, shared=shared)
        self._turns = Places(config.max_running_turns, shared=shared)

    def take_request(self, tenant: str) -> None:
        limits = self._limits(tenant)
        if rate := limits.requests_per_second:
            burst = limits.request_burst or max(rate, 1)
            if (delay := self._requests.wait(tenant, rate, burst)) > 0:
                problem = f"the tenant may make {rate:g} requests a second"
                raise _exhausted("RATE_LIMIT", problem, delay)
            self._requests.spend(tenant, rate, 1)

    @contextlib.contextmanager
    def stream(self, tenant: str) -> Iterator[None]:
        most = self._limits(tenant).max_streams
        if fault := _no_room(self._streams, tenant, most, "STREAM_LIMIT", "open streams"):
            raise fault
        self._streams.take(tenant, holder := object())
        try:
            yield
        finally:
            self._streams.leave(tenant, holder)

    def refusals(self, tenant: str) -> tuple[Fault | None, Fault | None]:
        """Why the tenant may start no work, and why it may not set one more session running."""
        limits, no_quota = self._limits(tenant), None
        if most := limits.tokens_per_period:
            period = limits.token_period or _DAY
            if (delay := self._tokens.wait(tenant, most / period, most)) > 0:
                problem = f"the tenant has spent its {most} tokens per {period:g} s"
                no_quota = _exhausted("TOKEN_QUOTA", problem, delay)
        places = limits.max_running_turns
        return no_quota, _no_room(self._turns, tenant, places, "TURN_LIMIT", "running turns")

    def accepted(self, ref: SessionRef, actor: Actor, ack: pb.Ack) -> None:
        # The place is taken before the commit, or all the sends in one would pass together.
        if ack.turn or ack.loop:
            self._turns.take(ref.tenant, ref.id)

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        if decided.listing.status == pb.SESSION_STATUS_RUNNING:
            self._turns.take(ref.tenant, ref.id)
        else:
            self._turns.leave(ref.tenant, ref.id)
        limits = self._limits(ref.tenant)
        if limits.tokens_per_period and (spent := sum(map(tokens, decided.costs))):
            rate = limits.tokens_per_period / (limits.token_period or _DAY)
            self._tokens.spend(ref.tenant, rate, spent)

    def released(self, ref: SessionRef) -> None:
        self._turns.leave(ref.tenant, ref.id)

    def _limits(self, tenant: str) -> Limits:
        return self._tenants.get(tenant, self._defaults)


def _no_room(places: Places, tenant: str, most: int | None, reason: str, what: str) -> Fault | None:
    if most and places.held(tenant) >= most:
        return _exhausted(reason, f"the tenant is at its limit of {most} {what}", _PLACE_DELAY)
    if not places.has_room(tenant):
        return _exhausted("OVERLOADED", f"the server has no room for more {what}", _PLACE_DELAY)
    return None


def _exhausted(reason: str, problem: str, delay: float) -> Fault:
    message = f"{problem}: try again later"
    return Fault(Code.RESOURCE_EXHAUSTED, reason, message, min(delay, _LONGEST_DELAY))
