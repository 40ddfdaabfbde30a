"""Finds out, by probes, whether a model's server has silently cut a request.

What a probe proves is remembered for the model, so a request needs one only where it is larger
than any that is known to fit. `token_counts.py` explains the method. Where counts tell nothing,
the request's size is held against the model's window.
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
from sojourn_server.core.policy import ASSUMED_WINDOW
from sojourn_server.errors import Code
from sojourn_server.models import token_counts
from sojourn_server.models.prompt import ModelError, Overflow
from sojourn_server.models.token_counts import NOISE_TOKENS, SMALLEST_WINDOW
from sojourn_server.slices import sliced

log = logging.getLogger(__name__)

# A server can be restarted with another window, so nothing is believed for longer.
_BELIEVED_MS = 3_600_000
_MAX_MODELS = 1024
_LEAST_PADDING = 4 * NOISE_TOKENS
_USUAL_PADDING = 4000
_MOST_PADDING = 64_000
_LARGEST_WINDOW = 1_000_000
_CONTROL_PADDING = 200


Ask = Callable[[Prompt], Awaitable[pb.AssistantMessage]]


class Truncated(Overflow):
    """The server answered, but had dropped part of the request, or may have."""


@dataclass(slots=True)
class _Known:
    expires_ms: int
    fits: int = SMALLEST_WINDOW
    """A request of fewer tokens is read whole."""
    window: int = 0
    """Set once the server is proved to cut."""
    refuses: bool = False
    """The server refuses what does not fit, and so never cuts."""
    miscounts: bool = False
    """Its counts do not follow what it is sent."""
    took_excess: bool = False
    """It did not refuse a probe that was far beyond its supposed window."""
    most_padding: int = _MOST_PADDING
    """This falls when a probe fails, since its size may be why."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class TruncationCheck:
    def __init__(
        self, providers: Mapping[str, Provider], windows: Mapping[str, int], ask: Ask
    ) -> None:
        self._suspects = {name: each for name, each in providers.items() if _may_truncate(each)}
        self._windows = windows
        self._ask = ask
        self.known: dict[str, _Known] = {}

    async def check(self, prompt: Prompt, reply: pb.AssistantMessage) -> None:
        """Raises Truncated if the request may have been cut, or the outage that a probe met."""
        if provider_of(reply.model) not in self._suspects:
            return
        if (known := self._known_of(reply.model)).refuses:
            return
        trial = _Trial(self._ask, known, prompt, reply)
        try:
            counted = await trial.check_count()
            if window := self._window(prompt, reply.model, counted=counted):
                await trial.check_size(window, counted=counted)
        except Truncated:
            raise
        except Overflow:
            known.refuses = True

    def _window(self, prompt: Prompt, model: str, *, counted: bool) -> int:
        """A count outweighs any window but the provider's own, since an agent's may be a budget."""
        name, agent = provider_of(model), prompt.settings
        agents = (agent.context_window or 0) if agent and model == prompt.profile.model else 0
        if stated := self._suspects[name].context_window:
            return max(stated, agents)
        if counted:
            return 0
        found = self._windows.get(model) or self._windows.get(name, 0)
        return max(found, agents) or ASSUMED_WINDOW

    def _known_of(self, model: str) -> _Known:
        known, now_ms = self.known.get(model), clock.now_ms()
        if known is None or known.expires_ms <= now_ms:
            if len(self.known) >= _MAX_MODELS:
                self.known.clear()
            known = self.known[model] = _Known(now_ms + _BELIEVED_MS)
        return known


@dataclass(slots=True)
class _Trial:
    """The probes for one reply. It takes one as a rule, and more on a server that cuts.

    A probe that is refused as too long raises Overflow, which clears the server.
    """

    ask: Ask
    known: _Known
    prompt: Prompt
    reply: pb.AssistantMessage
    size: int = 0

    async def check_count(self) -> bool:
        """Says whether the reply's count of input tokens shows that the request was read whole."""
        known, seen = self.known, self.reply.usage.input_tokens
        if not seen or known.miscounts:
            return False
        # Only the stamp of a request that may have been cut is ever read.
        if seen >= SMALLEST_WINDOW:
            token_counts.stamp(self.prompt, self.reply)
        estimate = await token_counts.most_tokens_in_slices(self.prompt, self.reply)
        # A count far above the estimate is made up, and must not set the size of a probe.
        self.size = max(estimate, min(seen, 4 * estimate))
        if self.size < known.fits:
            return True
        try:
            # Sessions take turns, so that one probe can answer for all of them.
            async with known.lock:
                settled = known.refuses or known.miscounts or self.size < known.fits
                cut = not settled and await self._was_cut()
        except ModelError as error:
            if error.outage or isinstance(error, Overflow):
                raise
            await sliced(self._check_without_probes, error)
            return False
        if cut:
            raise _truncated(self.reply.model, known.window)
        return not known.miscounts

    async def check_size(self, window: int, *, counted: bool) -> None:
        """A request beyond the window is trusted only on a server that would have refused it."""
        known, seen = self.known, self.reply.usage.input_tokens
        # A gateway may count what it was sent, and not what the server behind it has read.
        if counted and seen <= window:
            return
        if await sliced(token_counts.most_tokens, self.prompt) <= window:
            return
        async with known.lock:
            if not (known.refuses or known.took_excess):
                padding = min(max(2 * window, _USUAL_PADDING), _LARGEST_WINDOW)
                await self._count_unless_refused(token_counts.trivial(self.prompt), padding)
                known.took_excess = True
        if not known.refuses:
            raise _doubted(self.reply.model, window)

    def _check_without_probes(self, error: ModelError) -> None:
        known, model, seen = self.known, self.reply.model, self.reply.usage.input_tokens
        log.info("Could not probe %r for truncation: %s", model, error.reason)
        if 0 < known.window <= self.size:
            raise _doubted(model, known.window)
        if token_counts.falls_short(self.prompt, self.reply):
            raise _doubted(model, seen)

    async def _was_cut(self) -> bool:
        known, seen = self.known, self.reply.usage.input_tokens
        padding, count = await self._count_padded()
        grown = count - seen >= padding * 0.9
        if grown and (count >= self.size or not await self._has_more_than(seen + NOISE_TOKENS)):
            known.fits = max(known.fits, count - NOISE_TOKENS)
            if count > known.window + NOISE_TOKENS:
                known.window = 0
            return False
        if not known.window:
            await self._measure_window(max(seen, count))
        if not known.window:
            return False
        if abs(count - seen) <= NOISE_TOKENS:
            # One count can stand still by chance, where a server drops whole blocks.
            count = await self._count(self.prompt, padding + 10 * NOISE_TOKENS)
        return abs(count - seen) <= NOISE_TOKENS or await self._has_more_than(seen)

    async def _count_padded(self) -> tuple[int, int]:
        """Gives the padding and the count of the largest probe that the server takes."""
        known = self.known
        while True:
            # So much padding outweighs any change of tokenizer between the two requests.
            padding = min(max(2 * self.size, _USUAL_PADDING), known.most_padding)
            try:
                count = await self._count(self.prompt, padding)
            except ModelError as error:
                if isinstance(error, Overflow) or padding <= _LEAST_PADDING:
                    raise
                known.most_padding = max(padding // 8, _LEAST_PADDING)
                if error.outage:
                    # If this fails too, the outage is real and a smaller probe would not help.
                    await self._count(token_counts.trivial(self.prompt), 0)
            else:
                known.most_padding = min(4 * known.most_padding, _MOST_PADDING)
                return padding, count

    async def _has_more_than(self, seen: int) -> bool:
        """A server that drops whole blocks still has room after a cut, so the parts are counted."""
        empty = await self._count(token_counts.trivial(self.prompt), 0)
        total = 0
        parts = token_counts.parts(self.prompt, max(self.known.window, seen, SMALLEST_WINDOW))
        while part := await sliced(lambda: next(parts, None)):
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
            known.miscounts = True
            return
        padding = min(max(3 * self.size, _USUAL_PADDING), _LARGEST_WINDOW)
        count = await self._count_unless_refused(trivial, padding)
        if count > padding / 2:
            known.fits = max(known.fits, count - NOISE_TOKENS)
            return
        known.window = max(count, largest_count, SMALLEST_WINDOW)
        known.fits = max(known.window - NOISE_TOKENS, SMALLEST_WINDOW)
        log.warning("%r silently drops input beyond %d tokens", self.reply.model, known.window)

    async def _count_unless_refused(self, prompt: Prompt, padding: int) -> int:
        try:
            return await self._count(prompt, padding)
        except ModelError as error:
            if error.outage or isinstance(error, Overflow):
                raise
            return 0

    async def _count(self, prompt: Prompt, padding: int) -> int:
        probe = token_counts.padded(prompt, self.reply.model, padding, secrets.token_hex(3))
        return (await self.ask(probe)).usage.input_tokens


def _may_truncate(provider: Provider) -> bool:
    if provider.may_truncate is not None:
        return provider.may_truncate
    return provider.api != "demo" and not vendors.refuses_overflow(provider)


def _truncated(model: str, window: int) -> Truncated:
    problem = (
        f"silently dropped part of its input, and reads only about {window} tokens: "
        "give it a larger window, and state that as context_window in the config"
    )
    return _error(model, window, problem)


def _doubted(model: str, window: int) -> Truncated:
    problem = (
        f"may have silently dropped part of its input, since it seems to read only {window} "
        "tokens: state a larger context_window, or may_truncate = false if it never drops any"
    )
    return _error(model, window, problem)


def _error(model: str, window: int, problem: str) -> Truncated:
    error = Truncated(Code.OUT_OF_RANGE, "CONTEXT_TRUNCATED", f"{model} {problem}")
    error.model, error.window = model, window
    return error
