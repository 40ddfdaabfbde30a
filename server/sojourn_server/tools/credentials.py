"""Keeps what a function gives as credentials, and asks it again when they are about to expire."""

import asyncio
import logging
import math
import sys
import sysconfig
import traceback
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from time import time
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from sojourn_server.config.fields import Function
from sojourn_server.hooks import Context
from sojourn_server.tools.functions import FunctionFailed, FunctionTimedOut, UserFunction
from sojourn_server.tools.scopes import Fields, Scope, scope_of, watched

log = logging.getLogger(__name__)

MAX_KEPT = 10_000
TIMEOUT_SECONDS = 30
RENEW_EARLY_SECONDS = 60
# Credentials with no expiry are asked for again after this long, so that a rotated key arrives.
LIFETIME_SECONDS = 300
MAX_LIFETIME_SECONDS = 86_400

T = TypeVar("T")


class CredentialsMissing(Exception):
    """There are none to be had, so waiting would not help. The message holds no secret."""


class CredentialsUnavailable(Exception):
    """The function failed, and may work later. The message holds no secret."""


@dataclass(frozen=True, slots=True, eq=False)
class Lease(Generic[T]):
    value: T = field(repr=False)
    scope: Scope
    renew_at: float
    expires_at: float


class Credentials(Generic[T]):
    """The function returns a value, a value and its expiry, or None. `read` checks the value.

    Its answer serves the callers in one tenant who match in each field that it read of its Context.
    `secrets` names those of a turn's that it is given, and None means all.
    """

    def __init__(
        self,
        function: Function,
        folder: str,
        place: str,
        read: Callable[[Any], T],
        secrets: Collection[str] | None = (),
    ) -> None:
        self._function = UserFunction(function, folder, place).taking()
        self._function.logs_failures = False
        self.takes_context = self._function.takes_context
        self._read = read
        self._secrets = secrets
        # These are the sets of fields that its answers have depended on.
        self._readings: set[Fields] = set()
        self._kept: OrderedDict[Scope, tuple[Lease[T], asyncio.TimerHandle]] = OrderedDict()
        self._renewals: dict[Scope, asyncio.Task[tuple[Scope, Lease[T] | Exception]]] = {}

    async def get(self, context: Context | None, *, logs_failure: bool = True) -> Lease[T]:
        """Raises CredentialsMissing or CredentialsUnavailable."""
        if self.takes_context and context is None:
            raise CredentialsMissing(f"{self._function.name} needs a session's Context")
        context = self._told(context)
        for lease in self._leases(context):
            if time() < lease.renew_at:
                self._kept.move_to_end(lease.scope)
                return lease
        outcome = await self._renewed(context, logs_failure)
        if isinstance(outcome, Lease):
            return outcome
        for old in self._leases(context):
            if isinstance(outcome, CredentialsMissing):
                self.drop(old)
            elif time() < old.expires_at:
                return old
        raise type(outcome)(*outcome.args)

    def caller(self, context: Context) -> Scope:
        """It is the same for callers whom the function has so far not told apart."""
        return scope_of(self._told(context), Fields().union(*self._readings))

    def drop(self, lease: Lease[T]) -> None:
        """Forgets refused credentials, unless another caller has replaced them already."""
        if (kept := self._kept.get(lease.scope)) and kept[0] is lease:
            self._forget(lease.scope)

    async def close(self) -> None:
        for renewal in (renewals := list(self._renewals.values())):
            renewal.cancel()
        await asyncio.gather(*renewals, return_exceptions=True)
        for scope in list(self._kept):
            self._forget(scope)

    def _told(self, context: Context | None) -> Context | None:
        if context is None or not self.takes_context:
            return None
        if self._secrets is None or not context.secrets:
            return context
        listed = {name: value for name, value in context.secrets.items() if name in self._secrets}
        return replace(context, secrets=MappingProxyType(listed))

    def _leases(self, context: Context | None) -> list[Lease[T]]:
        found = (self._kept.get(scope_of(context, fields)) for fields in self._readings)
        return [kept[0] for kept in found if kept]

    async def _renewed(self, context: Context | None, logs_failure: bool) -> Lease[T] | Exception:
        """Callers who look alike share a call, and ask again if it turns out to tell them apart."""
        fields = Fields().union(*self._readings)
        while True:
            if (alike := scope_of(context, fields)) not in self._renewals:
                renewal = self._renew(alike, context, logs_failure)
                self._renewals[alike] = asyncio.create_task(renewal)
            # One caller's cancellation must not end the renewal that the others wait for.
            scope, outcome = await asyncio.shield(self._renewals[alike])
            if scope_of(context, scope[0]) == scope:
                return outcome
            fields |= scope[0]

    async def _renew(
        self, alike: Scope, context: Context | None, logs_failure: bool
    ) -> tuple[Scope, Lease[T] | Exception]:
        read: set[str] = set()
        # A session's metadata can change during the call.
        context = context and replace(context, metadata=MappingProxyType(dict(context.metadata)))
        try:
            answer = await self._call(context, read, logs_failure)
            # A lazy answer reads the Context only as it is checked.
            value, renew_at, expires_at = self._checked(answer)
        except (CredentialsMissing, CredentialsUnavailable) as failure:
            return scope_of(context, Fields(read)), failure
        finally:
            del self._renewals[alike]
        lease = Lease(value, scope_of(context, Fields(read)), renew_at, expires_at)
        self._keep(lease)
        return lease.scope, lease

    def _keep(self, lease: Lease[T]) -> None:
        self._readings.add(lease.scope[0])
        self._forget(lease.scope)
        # It may hold a turn's secret, so it does not stay in memory until its place is needed.
        lifetime = min(lease.expires_at - time(), MAX_LIFETIME_SECONDS)
        timer = asyncio.get_running_loop().call_later(lifetime, self._forget, lease.scope)
        self._kept[lease.scope] = lease, timer
        if len(self._kept) > MAX_KEPT:
            self._forget(next(iter(self._kept)))

    def _forget(self, scope: Scope) -> None:
        if kept := self._kept.pop(scope, None):
            kept[1].cancel()

    async def _call(self, context: Context | None, read: set[str], logs_failure: bool) -> Any:
        name, given = self._function.name, context and watched(context, read)
        try:
            return await self._function(context=given, timeout=TIMEOUT_SECONDS)
        except FunctionFailed as failure:
            cause = failure.__cause__
            if isinstance(cause, CredentialsMissing | CredentialsUnavailable):
                raise cause from None
            if cause is None or isinstance(failure, FunctionTimedOut):
                raise CredentialsUnavailable(f"{name} gave no answer in time") from None
            # The exception's own words are left out, because they may quote a secret.
            problem = f"{name} raised {type(cause).__name__}"
            if logs_failure:
                whose = f" for the tenant {context.tenant!r}" if context else ""
                log.warning("%s at %s%s", problem, _place_of(cause), whose)
            raise CredentialsUnavailable(problem) from None

    def _checked(self, answer: Any) -> tuple[T, float, float]:
        name, now = self._function.name, time()
        value, expiry = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
        if value is None:
            raise CredentialsMissing(f"{name} returned None")
        try:
            expires_at = _moment(expiry, now)
            early = min(RENEW_EARLY_SECONDS, max(expires_at - now, 0) / 2)
            return self._read(value), expires_at - early, expires_at
        except (ValueError, OverflowError) as error:
            raise CredentialsMissing(f"{name} returned {error}") from None


def _place_of(error: BaseException) -> str:
    """The innermost line of the user's code, or else the line that raised the error."""
    places = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    ours = {"sojourn", "sojourn_server", *sys.stdlib_module_names}
    others = [place for place in places if place[0] not in ours]
    installed = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    own = [place for place in others if not place[1].startswith(installed)]
    # Where the user's code is an installed package too, it is the first that was called.
    _, file, line = (own or others[:1] or places)[-1]
    return f"{file}:{line}"


def _moment(expiry: object, now: float) -> float:
    match expiry:
        case None:
            return now + LIFETIME_SECONDS
        case timedelta():
            return now + expiry.total_seconds()
        case datetime() if expiry.tzinfo:
            return expiry.timestamp()
        # A smaller number is a lifetime that was mistaken for a Unix time.
        case int() | float() if 1e9 < expiry < math.inf:
            return expiry
    raise ValueError("an expiry that is no timedelta, datetime with a time zone, or Unix time")
