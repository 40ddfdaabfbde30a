"""A client's bearer token: a fixed one, or what a function gives until that expires."""

import base64
import concurrent.futures
import contextlib
import json
import math
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sojourn._errors import UnauthenticatedError, invalid
from sojourn._io import IO, Cancel, Metadata, StreamingRpc

TokenSource = str | Callable[[], str | Awaitable[str]] | None

FUNCTION_SECONDS = 30
RENEW_EARLY_SECONDS = 60
_MIN_KEPT_SECONDS = 1
# A function with a cache of its own may need a moment to see that its token has expired.
_PAUSES_AFTER_EXPIRY = (0, 0.5, 1)
_WELL_FORMED = re.compile(r"[!-~]+")
_RULE = "printable ASCII, with no space or line break"


@dataclass(eq=False)
class Bearer:
    """One token, as it goes with calls."""

    metadata: Metadata = field(repr=False)
    is_renewable: bool = False
    renew_at: float = math.inf
    expires_at: float = math.inf
    has_worked: bool = False

    @contextlib.contextmanager
    def judged(self) -> Iterator[None]:
        """Wraps the wait for a response, to learn what the server makes of the token."""
        try:
            yield
        except UnauthenticatedError as error:
            if not self.is_renewable:
                raise
            self.renew_at = self.expires_at = -math.inf
            raise TokenRefusedError(error, had_worked=self.has_worked) from None
        self.has_worked = True


class TokenRefusedError(UnauthenticatedError):
    """The server refused a function's token, and may take its next."""

    def __init__(self, refusal: UnauthenticatedError, *, had_worked: bool) -> None:
        super().__init__(refusal.message, refusal.reason)
        self.had_worked = had_worked


class Refusals:
    """Decides whether one operation is tried again with a new token."""

    def __init__(self, io: IO) -> None:
        self._io = io
        self._in_a_row = 0

    async def pause(self, error: TokenRefusedError) -> None:
        """Returns when it is time for the next attempt, or raises."""
        pauses = _PAUSES_AFTER_EXPIRY if error.reason == "TOKEN_EXPIRED" else (0,)
        if error.had_worked:
            self._in_a_row = 0
        if self._in_a_row >= len(pauses):
            message = f"the server refuses what the token function gives: {error.message}"
            raise UnauthenticatedError(message, error.reason) from None
        await self._io.sleep(pauses[self._in_a_row])
        self._in_a_row += 1


class JudgedRpc:
    """A stream that tells its token how the server took it."""

    def __init__(self, call: StreamingRpc, bearer: Bearer) -> None:
        self._call = call
        self._bearer = bearer

    async def write(self, request: Any) -> None:
        # A write succeeds whatever the token is, so only its failure says anything.
        try:
            await self._call.write(request)
        except UnauthenticatedError:
            with self._bearer.judged():
                raise

    async def read(self) -> Any:
        with self._bearer.judged():
            return await self._call.read()

    def cancel(self) -> None:
        self._call.cancel()


_Outcome = concurrent.futures.Future[Bearer | BaseException]


class Token:
    """Threads or tasks that need a new token at the same time share one call of the function."""

    def __init__(self, source: TokenSource) -> None:
        self._function = source if callable(source) else None
        self.is_renewable = callable(source)
        self._lock = threading.Lock()
        self._renewal: tuple[_Outcome, Cancel, float] | None = None
        if callable(source):
            self._bearer = Bearer(None, renew_at=-math.inf, expires_at=-math.inf)
        elif source is None:
            self._bearer = Bearer(None)
        elif isinstance(source, str) and _WELL_FORMED.fullmatch(source):
            self._bearer = Bearer(_metadata(source))
        else:
            raise invalid(f"the token must be a function, or {_RULE}")

    async def bearer(self, io: IO) -> Bearer:
        if time.time() < (bearer := self._bearer).renew_at:
            return bearer
        outcome = await self._renewed(io)
        if isinstance(outcome, Bearer):
            return outcome
        if (now := time.time()) < bearer.expires_at:
            bearer.renew_at = min(now + _MIN_KEPT_SECONDS, bearer.expires_at)
            return bearer
        if isinstance(outcome, _UnusableError):
            raise UnauthenticatedError(f"the token function {outcome}", "TOKEN_FUNCTION_FAILED")
        # The exception's own words may quote a secret, so they are only in the cause.
        message = f"the token function raised {type(outcome).__name__}"
        raise UnauthenticatedError(message, "TOKEN_FUNCTION_FAILED") from outcome

    async def _renewed(self, io: IO) -> Bearer | BaseException:
        with self._lock:
            if time.time() < self._bearer.renew_at:
                return self._bearer
            now = time.monotonic()
            if not self._renewal or self._renewal[0].done() or now >= self._renewal[2]:
                outcome = _Outcome()
                outcome.set_running_or_notify_cancel()
                # It runs apart from its first caller, whose cancellation must not end it.
                cancel = io.spawn(self._renew(io, outcome))
                self._renewal = outcome, cancel, now + FUNCTION_SECONDS
            outcome, cancel, deadline = self._renewal
        await io.wait(outcome, deadline - now)
        if outcome.done():
            return outcome.result()
        cancel()
        return _UnusableError(f"gave no answer in {FUNCTION_SECONDS:g} s")

    async def _renew(self, io: IO, outcome: _Outcome) -> None:
        assert self._function
        try:
            self._bearer = bearer = _bearer_of(await io.invoke(self._function))
        except BaseException as error:
            outcome.set_result(error)
        else:
            outcome.set_result(bearer)


class _UnusableError(Exception):
    """The message says what the function did, and holds no token."""


def _metadata(token: str) -> Metadata:
    return (("authorization", f"Bearer {token}"),)


def _bearer_of(answer: object) -> Bearer:
    if not isinstance(answer, str):
        raise _UnusableError(f"must return a str, and returned a {type(answer).__name__}")
    if not _WELL_FORMED.fullmatch(token := answer.strip()):
        raise _UnusableError(f"must return {_RULE}")
    bearer, now = Bearer(_metadata(token), is_renewable=True), time.time()
    # If it seems to have expired already, this machine's clock may be wrong, so the server decides.
    if now < (expiry := _expiry(token)) < math.inf:
        early = min(RENEW_EARLY_SECONDS, (expiry - now) / 2)
        bearer.expires_at = expiry
        bearer.renew_at = min(max(expiry - early, now + _MIN_KEPT_SECONDS), expiry)
    return bearer


def _expiry(token: str) -> float:
    """Reads a JWT's `exp`. It needs no proof, since it only says when to ask again."""
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError, OverflowError):
        return math.inf
