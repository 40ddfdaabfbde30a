"""Keeps one end user from using up a tenant's requests, streams or running turns."""

import contextlib
from collections.abc import Iterator, Mapping

from sojourn_server.access.meters import Buckets, at_limit, take_request
from sojourn_server.config.access import Limits
from sojourn_server.core.authority import Actor, user_name
from sojourn_server.errors import Fault
from sojourn_server.shares import Places
from sojourn_server.store import SessionRef


class UserQuotas:
    def __init__(self) -> None:
        self._requests = Buckets()
        # These only count. The node's capacity is shared out between tenants.
        self._streams, self._running = Places(0), Places(0)
        self._user_of: dict[tuple[str, str], str] = {}
        self.follow(Limits(), {})

    def follow(self, defaults: Limits, tenants: Mapping[str, Limits]) -> None:
        self._defaults = defaults.of_one_user()
        self._tenants = {name: limits.of_one_user() for name, limits in tenants.items()}

    def take_request(self, actor: Actor) -> None:
        take_request(self._requests, actor.user, self._limits(actor.tenant), "user")

    @contextlib.contextmanager
    def stream(self, actor: Actor) -> Iterator[None]:
        user, most = actor.user, self._limits(actor.tenant).max_streams
        if most and self._streams.held(user) >= most:
            raise at_limit("STREAM_LIMIT", "user", most, "open streams")
        self._streams.take(user, holder := object())
        try:
            yield
        finally:
            self._streams.leave(user, holder)

    def no_place(self, tenant: str, owner: str) -> Fault | None:
        most = self._limits(tenant).max_running_turns
        if most and self._running.held(user_name(tenant, owner)) >= most:
            return at_limit("TURN_LIMIT", "user", most, "running turns")
        return None

    def note_running(self, ref: SessionRef, owner: str) -> None:
        if owner and ref.name not in self._user_of:
            self._user_of[ref.name] = user = user_name(ref.tenant, owner)
            self._running.take(user, ref.id)

    def note_stopped(self, ref: SessionRef) -> None:
        if user := self._user_of.pop(ref.name, None):
            self._running.leave(user, ref.id)

    def _limits(self, tenant: str) -> Limits:
        return self._tenants.get(tenant, self._defaults)
