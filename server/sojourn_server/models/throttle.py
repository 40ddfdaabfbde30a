"""Keeps an outage or a storm of 429s from multiplying the load on a provider."""

import asyncio
import random
import time

from sojourn_server.config.providers import Provider

MAX_BACKOFF_SECONDS = 8
# A call that is told to wait longer than this fails at once.
MAX_RETRY_AFTER_SECONDS = 120
# While no call succeeds, all sessions share this budget of retries.
RETRY_BURST = 20
RETRIES_PER_SECOND = 10


class Throttle:
    """One provider's limits, shared by every session."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.slots = asyncio.Semaphore(provider.max_concurrent)
        self._held_until: dict[str, float] = {}
        self._failing = False
        # The budget of retries is full again at this time. Each retry moves the time later.
        self._budget_full_at = 0.0

    def accepted(self) -> None:
        """Notes that the provider has begun a reply, so retries no longer draw on the budget."""
        self._failing = False

    def succeeded(self) -> None:
        self._budget_full_at = 0.0

    def failed(self, model: str, retry_after: float | None) -> None:
        """Notes a failure. One caller's Retry-After holds back all callers of that model."""
        self._failing = True
        if retry_after:
            now = time.monotonic()
            self._held_until = {name: at for name, at in self._held_until.items() if at > now}
            self._held_until[model] = max(self._held_until.get(model, 0), now + retry_after)

    async def wait_out_hold(self, model: str) -> None:
        while (seconds := self._held_until.get(model, 0) - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    async def back_off(self, model: str, retries: int, told: bool) -> int | None:
        """Waits until a retry may go. Returns how many are then used, or None if none is left.

        A retry that the budget cannot pay for is used up without being sent.
        """
        while retries < self._provider.retries:
            if not told:
                delay = min(self._provider.retry_delay * 2 ** min(retries, 30), MAX_BACKOFF_SECONDS)
                await asyncio.sleep(delay * random.uniform(0.75, 1))
            await self.wait_out_hold(model)
            retries += 1
            told = False
            if not self._failing or self._spend():
                return retries
        return None

    def _spend(self) -> bool:
        now = time.monotonic()
        full_at = max(self._budget_full_at, now) + 1 / RETRIES_PER_SECOND
        if full_at - now > RETRY_BURST / RETRIES_PER_SECOND:
            return False
        self._budget_full_at = full_at
        return True
