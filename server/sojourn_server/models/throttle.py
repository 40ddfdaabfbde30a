"""Keeps one provider's outages and rate limits from multiplying the load on it.

A model that works has no record here. One that fails gets a `Strain`, which all sessions share.
Under a rate limit, requests then queue, with tenants taking turns, and go out at a pace that is
learned as TCP learns its own. Under an outage the model is down, and only one request now and then
finds out if it is back.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from sojourn_server.errors import Outage
from sojourn_server.models.failures import is_outage, is_rate_limit, recast
from sojourn_server.models.prompt import ModelError
from sojourn_server.models.tabs import TAB
from sojourn_server.shares import Slots

LONGEST_HOLD = 10.0
"""A request waits here for so many seconds without progress. A longer wait parks its turn."""
LONGEST_TRIAL_PAUSE = 15.0
_FORGET_AFTER = 120.0
_MAX_MODELS = 1024
# So many conversations must fail before one of them is not the likely cause.
_MANY_CONVERSATIONS = 3
# After so many failures in a row a model is checked, even before any call has spent its retries.
_MANY_FAILURES = 20
_FIRST_RATE, _LOWEST_RATE = 5.0, 0.5
log = logging.getLogger(__name__)


@dataclass(slots=True)
class Strain:
    """What is known of a model that has failed lately."""

    failure: ModelError
    failed_at: float = 0
    served_at: float = -math.inf
    # These describe the failures since the model last served a request.
    failures: int = 0
    failing_since: float = 0
    conversations: set[str] = field(default_factory=set)
    trial_pause: float = 0
    """While the model is down: the seconds between trial requests."""
    trial_at: float = 0
    # These set the pace under a rate limit.
    held_until: float = 0
    rate: float = 0
    safe_rate: float = math.inf
    """Up to this rate it grows fast, and beyond it slowly, since the limit is then near."""
    accepted: int = 0
    """How many requests the provider has accepted since the rate was last lowered."""
    slowed_at: float = 0
    next_at: float = 0
    line: Slots = field(default_factory=lambda: Slots(1))

    @property
    def widespread(self) -> bool:
        return len(self.conversations) >= _MANY_CONVERSATIONS


class Throttle:
    def __init__(self, reached: Callable[[], bool], whose: str) -> None:
        self._whose = whose
        self._reached = reached
        self._strains: dict[str, Strain] = {}

    def inherit(self, earlier: Self) -> None:
        self._strains = {
            model: replace(strain, conversations=set(strain.conversations), line=Slots(1))
            for model, strain in earlier._strains.items()
        }

    def is_widespread(self, model: str) -> bool:
        return model in self._strains and self._strains[model].widespread

    def is_well(self, model: str) -> bool:
        """Whether it has served a request since it last failed."""
        return model not in self._strains or not self._strains[model].failures

    def looks_down(self, model: str) -> bool:
        strain = self._strains.get(model)
        if strain is None or strain.trial_pause or is_rate_limit(strain.failure):
            return False
        return strain.widespread and strain.failures >= _MANY_FAILURES

    async def admit(self, model: str, *, has_fallback: bool) -> None:
        """Waits for the request's turn, or raises the failure that it would meet."""
        if (strain := self._strains.get(model)) is None:
            return
        if tab := TAB.get():
            tab.wait_in_line()
        async with strain.line:
            while True:
                now = time.monotonic()
                skip = has_fallback or (strain.widespread and is_outage(strain.failure))
                # A long delay is often a guess, so trial requests go out during one too.
                long_delay = strain.held_until - now > LONGEST_HOLD
                if (skip or long_delay) and now < strain.trial_at:
                    raise self.verdict(model, recast(strain.failure, type(strain.failure)))
                if long_delay or (pause := max(strain.held_until, strain.next_at) - now) <= 0:
                    break
                await asyncio.sleep(pause)
            if strain.trial_pause:
                strain.trial_pause = min(strain.trial_pause * 2, LONGEST_TRIAL_PAUSE)
                strain.trial_at = now + strain.trial_pause
            if strain.rate:
                # Timers fire late, so a request may make up for a little of that.
                strain.next_at = max(strain.next_at, now - 0.05) + 1 / strain.rate

    def accepted(self, model: str) -> None:
        """The provider has begun a response."""
        if strain := self._strains.get(model):
            strain.accepted += 1
            if strain.rate:
                strain.rate += 1 if strain.rate < strain.safe_rate else 0.15
            # Where errors come inside streams, only a whole reply shows that the model works.
            if strain.failure.status:
                self.served(model, time.monotonic())

    def served(self, model: str, sent_at: float) -> None:
        if (strain := self._strains.get(model)) is None:
            return
        if strain.trial_pause:
            # A long reply that began before the outage does not show that it is over.
            if sent_at < strain.failing_since:
                return
            seconds = time.monotonic() - strain.failing_since
            log.warning("the model %r is back%s, after %.0f s", model, self._whose, seconds)
            if strain.held_until - time.monotonic() > LONGEST_HOLD:
                strain.held_until = 0
        strain.served_at = time.monotonic()
        strain.failures = strain.trial_pause = strain.trial_at = 0
        strain.conversations.clear()
        if strain.served_at - strain.failed_at > _FORGET_AFTER and strain.line.free:
            del self._strains[model]

    def failed(self, model: str, failure: ModelError, conversation: str, sent_at: float) -> bool:
        """Notes a failed request. Says whether it may queue again without using up a retry."""
        if model not in self._strains and len(self._strains) >= _MAX_MODELS:
            del self._strains[next(iter(self._strains))]
        strain, now = self._strains.setdefault(model, Strain(failure)), time.monotonic()
        strain.failure, strain.failed_at = recast(failure, type(failure)), now
        strain.failures += 1
        if strain.failures == 1:
            strain.failing_since = now
        repeated = not strain.widespread and conversation in strain.conversations
        if not strain.widespread:
            strain.conversations.add(conversation)
        if failure.retry_delay:
            strain.held_until = max(strain.held_until, now + failure.retry_delay)
        if failure.retry_delay > LONGEST_HOLD:
            self.mark_down(model)
            strain.trial_pause, strain.trial_at = LONGEST_TRIAL_PAUSE, now + LONGEST_TRIAL_PAUSE
            return False
        if not is_rate_limit(failure):
            return False
        # Requests that went out together fail together, so they lower the pace only once. So do the
        # retries of one request, which may be one that can never pass.
        if sent_at > strain.slowed_at and not repeated:
            strain.rate = max(strain.rate * 0.7, _LOWEST_RATE) if strain.rate else _FIRST_RATE
            # A refusal with few successes before it shows a spent allowance, and not its size.
            if strain.accepted >= strain.rate >= _FIRST_RATE * 2:
                strain.safe_rate = strain.rate
            strain.slowed_at, strain.accepted = now, 0
        if now - strain.failing_since > LONGEST_HOLD:
            self.mark_down(model)
            return False
        return bool(failure.retry_delay) or strain.widespread or strain.rate > _FIRST_RATE

    def mark_down(self, model: str) -> None:
        """The model is down, unless it has served a request since its last failure."""
        if (strain := self._strains.get(model)) and strain.failures and not strain.trial_pause:
            strain.trial_pause, strain.trial_at = 1, time.monotonic() + 1
            failure = strain.failure
            status = f", HTTP {failure.status}" if failure.status else ""
            log.warning("the model %r is down%s (%s%s)", model, self._whose, failure.reason, status)

    def verdict(self, model: str, failure: ModelError) -> ModelError:
        """Gives the failure of a call that goes no further, and says if it is worth waiting out."""
        if not is_outage(failure):
            return failure
        failure.outage, now = Outage.DOWN, time.monotonic()
        if strain := self._strains.get(model):
            failure.retry_delay = delay = max(0, strain.held_until - now)
            if delay > LONGEST_HOLD:
                failure.message += f" (It asks for a wait of {delay:.0f} s.)"
            if is_rate_limit(failure) and now - strain.served_at < _FORGET_AFTER:
                failure.outage = Outage.BUSY
        if not self._reached() and failure.reason == "PROVIDER_UNREACHABLE":
            failure.outage = Outage.NEVER_REACHED
        return failure
