"""Each tenant's limits, and the node's own. They refuse new work and never stop what runs."""

import contextlib
from collections.abc import Iterator, Sequence

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.config.access import Limits
from sojourn_server.core.state import State
from sojourn_server.core.units import tokens
from sojourn_server.errors import Code, Fault
from sojourn_server.rpc.access.meters import Buckets, Places
from sojourn_server.runtime.actor import Actor
from sojourn_server.runtime.observers import Observer
from sojourn_server.store import SessionRef

_DAY = 86_400
_LONGEST_DELAY = 365 * _DAY
_PLACE_DELAY = 1  # a guess: nobody knows when a turn or a stream will end
# Whatever ends work or answers a wait is left out, so that a tenant at its limit can wind down.
_STARTERS = frozenset(
    {"send", "steer", "compact", "resume", "steer_participant", "replace_participant"}
    | {"start_loop", "signal", "resume_loop", "run_loop", "retry_loop"}
)


def starts_work(command: pb.Command) -> bool:
    return command.WhichOneof("kind") in _STARTERS or command.reset.summarize


class Quotas(Observer):
    def __init__(self, config: Config, *, shared: bool) -> None:
        """`shared` says that there can be several tenants, so that none may fill the node."""
        self._defaults = defaults = config.tenant_defaults
        self._tenants = {name: limits.over(defaults) for name, limits in config.tenants.items()}
        self._requests, self._tokens = Buckets(), Buckets()
        self._streams = Places(config.max_streams, shared=shared)
        self._turns = Places(config.max_running_turns, shared=shared)

    def take_request(self, tenant: str) -> None:
        limits = self._limits(tenant)
        if rate := limits.requests_per_second:
            if (
                delay := self._requests.wait(tenant, rate, limits.request_burst or max(rate, 1))
            ) > 0:
                raise _exhausted(
                    "RATE_LIMIT", f"the tenant may make {rate:g} requests a second", delay
                )
            self._requests.spend(tenant, rate, 1)

    @contextlib.contextmanager
    def stream(self, tenant: str) -> Iterator[None]:
        most = self._limits(tenant).max_streams
        _check_room(self._streams, tenant, most, "STREAM_LIMIT", "open streams")
        self._streams.take(tenant, holder := object())
        try:
            yield
        finally:
            self._streams.leave(tenant, holder)

    def check_work(self, tenant: str, *, running: bool) -> None:
        """A session that is `running` has its place already."""
        limits = self._limits(tenant)
        if most := limits.tokens_per_period:
            period = limits.token_period or _DAY
            if (delay := self._tokens.wait(tenant, most / period, most)) > 0:
                problem = f"the tenant has spent its {most} tokens per {period:g} s"
                raise _exhausted("TOKEN_QUOTA", problem, delay)
        if not running:
            _check_room(
                self._turns, tenant, limits.max_running_turns, "TURN_LIMIT", "running turns"
            )

    def accepted(self, ref: SessionRef, actor: Actor, ack: pb.Ack) -> None:
        # Before the commit, or all the sends that share one would pass the limit together.
        if ack.turn or ack.loop:
            self._turns.take(ref.tenant, ref.id)

    def committed(
        self, ref: SessionRef, events: Sequence[pb.Event], state: State, seconds: float
    ) -> None:
        if state.status == pb.SESSION_STATUS_RUNNING:
            self._turns.take(ref.tenant, ref.id)
        else:
            self._turns.leave(ref.tenant, ref.id)
        limits = self._limits(ref.tenant)
        if limits.tokens_per_period and (spent := _tokens_spent(events)):
            rate = limits.tokens_per_period / (limits.token_period or _DAY)
            self._tokens.spend(ref.tenant, rate, spent)

    def released(self, ref: SessionRef) -> None:
        self._turns.leave(ref.tenant, ref.id)

    def _limits(self, tenant: str) -> Limits:
        return self._tenants.get(tenant, self._defaults)


def _check_room(places: Places, tenant: str, most: int | None, reason: str, what: str) -> None:
    if most and places.held(tenant) >= most:
        raise _exhausted(reason, f"the tenant is at its limit of {most} {what}", _PLACE_DELAY)
    if not places.has_room(tenant):
        raise _exhausted("OVERLOADED", f"the server has no room for more {what}", _PLACE_DELAY)


def _exhausted(reason: str, problem: str, delay: float) -> Fault:
    message = f"{problem}: try again later"
    return Fault(Code.RESOURCE_EXHAUSTED, reason, message, min(delay, _LONGEST_DELAY))


def _tokens_spent(events: Sequence[pb.Event]) -> int:
    """What the session's own model calls cost. A child's are counted in the child."""
    spent, previous = 0, ""
    for event in events:
        body = getattr(event, kind := event.WhichOneof("kind") or "")
        match kind:
            case "assistant_message" if previous == "wait_ended":
                pass  # a reviewer let it through, and it was counted when it was held
            case "reply_held":
                spent += tokens(body.reply.usage)
            case "loop_planned":
                spent += tokens(body.plan.usage)
            case _ if "usage" in body.DESCRIPTOR.fields_by_name:
                spent += tokens(body.usage)
        previous = kind
    return spent
