"""Keeps an outage or a storm of 429s from multiplying the load on a provider."""

import asyncio
import random
import time

from sojourn_server.config.providers import Provider

MAX_BACKOFF_SECONDS = 8
# Told to wait longer than this, a call fails at once.
MAX_RETRY_AFTER_SECONDS = 120
# While nothing succeeds, all sessions together retry this often.
RETRY_BURST = 20
RETRIES_PER_SECOND = 10


class Throttle:
    """One provider's limits, shared by every session."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.slots = asyncio.Semaphore(provider.max_concurrent)
        self._held_until: dict[str, float] = {}
        # The budget is whole at this time, and each retry puts it off.
        self._budget_full_at = 0.0

    def succeeded(self) -> None:
        self._budget_full_at = 0.0

    def hold(self, model: str, seconds: float) -> None:
        """One caller's Retry-After holds back all callers of that model."""
        now = time.monotonic()
        self._held_until = {name: at for name, at in self._held_until.items() if at > now}
        self._held_until[model] = max(self._held_until.get(model, 0), now + seconds)

    def held_for(self, model: str) -> float:
        return self._held_until.get(model, 0) - time.monotonic() if self._held_until else 0

    async def back_off(self, retries: int, told: bool) -> int | None:
        """Waits until a retry is due. Gives the number then used up, or None if there is none.

        A retry that the budget cannot pay for is used up without being sent.
        """
        while retries < self._provider.retries:
            if not told:
                delay = min(self._provider.retry_delay * 2 ** min(retries, 30), MAX_BACKOFF_SECONDS)
                await asyncio.sleep(delay * random.uniform(0.75, 1))
            retries += 1
            told = False
            now = time.monotonic()
            full_at = max(self._budget_full_at, now) + 1 / RETRIES_PER_SECOND
            if full_at - now <= RETRY_BURST / RETRIES_PER_SECOND:
                self._budget_full_at = full_at
                return retries
        return None
