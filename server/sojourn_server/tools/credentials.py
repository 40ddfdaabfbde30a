"""Keeps what a function gives as credentials, and asks it again when they are about to expire."""

import asyncio
import logging
import math
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from time import time
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from sojourn_server.config.fields import Function
from sojourn_server.hooks import Context
from sojourn_server.tools.functions import FunctionFailed, FunctionTimedOut, UserFunction

log = logging.getLogger(__name__)

MAX_KEPT = 10_000
TIMEOUT_SECONDS = 30
RENEW_EARLY_SECONDS = 60
# Credentials with no expiry are asked for again after this long, so that a rotated key arrives.
LIFETIME_SECONDS = 300

T = TypeVar("T")


class CredentialsMissing(Exception):
    """There are none to be had, so waiting would not help. The message holds no secret."""


class CredentialsUnavailable(Exception):
    """The function failed, and may work later. The message holds no secret."""


@dataclass(frozen=True, slots=True, eq=False)
class Lease(Generic[T]):
    value: T = field(repr=False)
    scope: Hashable
    renew_at: float
    expires_at: float


class Credentials(Generic[T]):
    """The function returns a value, a value and its expiry, or None. `read` checks the value.

    A function that takes a Context is told the tenant, the agent and the metadata, and its answer
    serves only callers who match in all three. It is told no more, so it cannot depend on more.
    """

    def __init__(
        self, function: Function, folder: str, place: str, read: Callable[[Any], T]
    ) -> None:
        self._function = UserFunction(function, folder, place).taking()
        self._function.logs_failures = False
        self.takes_context = self._function.takes_context
        self._read = read
        self._kept: OrderedDict[Hashable, Lease[T]] = OrderedDict()
        self._renewals: dict[Hashable, asyncio.Task[Lease[T] | Exception]] = {}

    async def get(self, context: Context | None) -> Lease[T]:
        """Raises CredentialsMissing or CredentialsUnavailable."""
        scope = self._scope(context)
        if (lease := self._kept.get(scope)) and time() < lease.renew_at:
            self._kept.move_to_end(scope)
            return lease
        if scope not in self._renewals:
            self._renewals[scope] = asyncio.create_task(self._renew(scope, context))
        # One caller's cancellation must not end the renewal that the others wait for.
        outcome = await asyncio.shield(self._renewals[scope])
        if isinstance(outcome, Exception):
            raise type(outcome)(*outcome.args)
        return outcome

    def drop(self, lease: Lease[T]) -> None:
        """Forgets refused credentials, unless another caller has replaced them already."""
        if self._kept.get(lease.scope) is lease:
            del self._kept[lease.scope]

    async def close(self) -> None:
        for renewal in (renewals := list(self._renewals.values())):
            renewal.cancel()
        await asyncio.gather(*renewals, return_exceptions=True)

    def _scope(self, context: Context | None) -> Hashable:
        if not self.takes_context:
            return None
        if context is None:
            raise CredentialsMissing(f"{self._function.name} needs a session's Context")
        return context.tenant, context.agent, frozenset(context.metadata.items())

    async def _renew(self, scope: Hashable, context: Context | None) -> Lease[T] | Exception:
        try:
            lease = self._lease(scope, await self._call(context))
        except CredentialsMissing as missing:
            self._kept.pop(scope, None)
            return missing
        except CredentialsUnavailable as failure:
            old = self._kept.get(scope)
            return old if old and time() < old.expires_at else failure
        finally:
            del self._renewals[scope]
        self._kept[scope] = lease
        self._kept.move_to_end(scope)
        if len(self._kept) > MAX_KEPT:
            self._kept.popitem(last=False)
        return lease

    async def _call(self, context: Context | None) -> Any:
        if context is not None:
            metadata = MappingProxyType(dict(context.metadata))
            context = Context("", context.tenant, context.agent, 0, metadata)
        name = self._function.name
        try:
            return await self._function(context=context, timeout=TIMEOUT_SECONDS)
        except FunctionFailed as failure:
            cause = failure.__cause__
            if isinstance(cause, CredentialsMissing | CredentialsUnavailable):
                raise cause from None
            if cause is None or isinstance(failure, FunctionTimedOut):
                raise CredentialsUnavailable(f"{name} gave no answer in time") from None
            # The exception's own words are left out, because they may quote a secret.
            problem = f"{name} raised {type(cause).__name__}"
            frame = traceback.extract_tb(cause.__traceback__)[-1]
            log.warning("%s at %s:%s", problem, frame.filename, frame.lineno)
            raise CredentialsUnavailable(problem) from None

    def _lease(self, scope: Hashable, answer: Any) -> Lease[T]:
        name, now = self._function.name, time()
        value, expiry = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
        if value is None:
            raise CredentialsMissing(f"{name} returned None")
        try:
            expires_at = _moment(expiry, now)
            early = min(RENEW_EARLY_SECONDS, max(expires_at - now, 0) / 2)
            return Lease(self._read(value), scope, expires_at - early, expires_at)
        except (ValueError, OverflowError) as error:
            raise CredentialsMissing(f"{name} returned {error}") from None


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
