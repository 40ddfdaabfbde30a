"""Finds out, by probes, whether a model's server has silently cut a request.

What a probe proves is remembered for the model, so a request needs one only where it is larger
than any that is known to fit. `token_counts.py` explains the method.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server import clock
from sojourn_server.config import provider_of, vendors
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.errors import Code
from sojourn_server.models import token_counts
from sojourn_server.models.prompt import Bill, ModelError, Overflow, Rejected
from sojourn_server.models.token_counts import NOISE_TOKENS, SMALLEST_WINDOW

log = logging.getLogger(__name__)

# A server can be restarted with another window, so nothing is believed for longer.
_BELIEVED_MS = 3_600_000
_PAUSE_AFTER_ERROR_MS = 60_000
_MAX_MODELS = 1024
_LEAST_PADDING = 4000
_MOST_PADDING = 64_000
_LARGEST_WINDOW = 1_000_000
_CONTROL_PADDING = 200


Ask = Callable[[Prompt, Bill], Awaitable[pb.AssistantMessage]]


class Truncated(Overflow):
    """The server answered, but had dropped part of the request."""


@dataclass(slots=True)
class _Known:
    expires_ms: int
    fits: int = SMALLEST_WINDOW
    """A request of fewer tokens is read whole."""
    window: int = 0
    """Set once the server is proved to cut."""
    exempt: bool = False
    """The server refuses what does not fit, or its counts tell nothing."""
    paused_until_ms: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def covers(self, size: int) -> bool:
        return self.exempt or size < self.fits


class TruncationCheck:
    def __init__(self, providers: Mapping[str, Provider], ask: Ask) -> None:
        self._suspects = {name for name, each in providers.items() if _may_truncate(each)}
        self._ask = ask
        self._known: dict[str, _Known] = {}

    async def check(self, prompt: Prompt, reply: pb.AssistantMessage, bill: Bill) -> None:
        """Raises Truncated if the reply is to a request that was cut."""
        seen = reply.usage.input_tokens
        if not seen or provider_of(reply.model) not in self._suspects:
            return
        if (known := self._known_of(reply.model)).exempt:
            return
        # Only the stamp of a request that may have been cut is ever read.
        if seen >= SMALLEST_WINDOW:
            token_counts.stamp(prompt, reply)
        estimate = token_counts.most_tokens(prompt, reply)
        # A count far above the estimate is made up, and must not set the size of a probe.
        size = max(estimate, min(seen, 4 * estimate))
        if known.covers(size):
            return
        trial = _Trial(self._ask, bill, known, prompt, reply, size)
        # Sessions take turns, so that one probe can answer for all of them.
        async with known.lock:
            if not known.covers(size) and await trial.was_cut():
                bill.append(reply.usage)
                raise _truncated(reply.model, known.window)

    def _known_of(self, model: str) -> _Known:
        known, now_ms = self._known.get(model), clock.now_ms()
        if known is None or known.expires_ms <= now_ms:
            if len(self._known) >= _MAX_MODELS:
                self._known.clear()
            known = self._known[model] = _Known(now_ms + _BELIEVED_MS)
        return known


@dataclass(slots=True)
class _Trial:
    """The probes for one reply. It takes one as a rule, and more on a server that cuts."""

    ask: Ask
    bill: Bill
    known: _Known
    prompt: Prompt
    reply: pb.AssistantMessage
    size: int

    async def was_cut(self) -> bool:
        known = self.known
        try:
            if clock.now_ms() >= known.paused_until_ms:
                return await self._probe()
        except Overflow:
            known.exempt = True
        except Rejected:
            # This is most likely an overflow in unknown words, but it proves less.
            known.fits = 2 * self.size
        except ModelError as error:
            log.warning("Could not check %r for truncation: %s", self.reply.model, error.reason)
            known.paused_until_ms = clock.now_ms() + _PAUSE_AFTER_ERROR_MS
        # With no evidence, only a server that has cut before is doubted.
        return not known.covers(self.size) and 0 < known.window <= self.size

    async def _probe(self) -> bool:
        known, seen = self.known, self.reply.usage.input_tokens
        # So much padding outweighs any change of tokenizer between the two requests.
        padding = min(max(2 * self.size, _LEAST_PADDING), _MOST_PADDING)
        count = await self._count(self.prompt, padding)
        if count - seen >= padding * 0.9:
            known.fits, known.window = max(count - NOISE_TOKENS, self.size + padding // 2), 0
            return False
        if not known.window:
            await self._measure_window(max(seen, count))
        if not known.window:
            return False
        if abs(count - seen) <= NOISE_TOKENS:
            # One count can stand still by chance, where a server drops whole blocks.
            count = await self._count(self.prompt, padding + 10 * NOISE_TOKENS)
        return abs(count - seen) <= NOISE_TOKENS or await self._has_more_than(seen)

    async def _has_more_than(self, seen: int) -> bool:
        """A server that drops whole blocks still has room after a cut, so the parts are counted."""
        empty = await self._count(token_counts.trivial(self.prompt), 0)
        total = 0
        for part in token_counts.parts(self.prompt, self.known.window):
            total += await self._count(part, 0) - empty
            if total > seen:
                return True
        return False

    async def _measure_window(self, largest_count: int) -> None:
        """A server is convicted only if its counts follow small requests, and stop at a ceiling."""
        known, trivial = self.known, token_counts.trivial(self.prompt)
        empty = await self._count(trivial, 0)
        growth = await self._count(trivial, _CONTROL_PADDING) - empty
        follows = 0 < empty < SMALLEST_WINDOW and _CONTROL_PADDING <= growth < SMALLEST_WINDOW
        if not follows or await self._count(trivial, 0) > empty:
            known.exempt = True
            return
        padding = min(max(3 * self.size, _LEAST_PADDING), _LARGEST_WINDOW)
        count = await self._count(trivial, padding)
        if count > padding / 2:
            known.fits = max(known.fits, count - NOISE_TOKENS)
            return
        known.window = max(count, largest_count, SMALLEST_WINDOW)
        known.fits = max(known.window - NOISE_TOKENS, SMALLEST_WINDOW)
        log.warning("%r silently drops input beyond %d tokens", self.reply.model, known.window)

    async def _count(self, prompt: Prompt, padding: int) -> int:
        probe = token_counts.padded(prompt, self.reply.model, padding, secrets.token_hex(3))
        self.bill.append(usage := (await self.ask(probe, self.bill)).usage)
        return usage.input_tokens


def _may_truncate(provider: Provider) -> bool:
    if provider.may_truncate is not None:
        return provider.may_truncate
    return provider.api != "demo" and not vendors.refuses_overflow(provider)


def _truncated(model: str, window: int) -> Truncated:
    message = (
        f"{model} silently dropped part of its input, and reads only about {window} tokens: "
        "give it a larger window, and state that as context_window in the config"
    )
    error = Truncated(Code.OUT_OF_RANGE, "CONTEXT_TRUNCATED", message)
    error.model, error.window = model, window
    return error
