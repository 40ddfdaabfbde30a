"""Sends one webhook's notifications, and decides what follows from each try.

Each tenant has a queue of its own, and the tenants share the requests that may be under way.
"""

import asyncio
import contextlib
import functools
import json
import logging
import random
from http import HTTPStatus
from typing import TYPE_CHECKING

from sojourn_server.background import supervise
from sojourn_server.clock import real_ms
from sojourn_server.core.notifications import topic_in
from sojourn_server.shares import Places, neediest
from sojourn_server.store.database import Row
from sojourn_server.store.notifications import Notification, Notifications

if TYPE_CHECKING:
    from sojourn_server.effects.receiver import Receiver, Refusal

AT_ONCE = 20
"""One tenant gets at most 16 of these requests."""
FIRST_DELAY = 2.0
LONGEST_DELAY = 3600.0
LONGEST_RETRY_AFTER = 86_400.0
log = logging.getLogger(__name__)


def delay_after(tries: int) -> float:
    """It doubles each time, and is spread so that what failed together does not return as one."""
    return min(FIRST_DELAY * (1 << min(tries - 1, 32)), LONGEST_DELAY) * random.uniform(0.5, 1)


class Sender:
    def __init__(self, name: str, receiver: "Receiver", store: Notifications) -> None:
        self.receiver = receiver
        self.at_rest = asyncio.Event()
        self._name = name
        self._store = store
        self._under_way: dict[Row, asyncio.Task[None]] = {}
        self._places = Places(AT_ONCE)
        self._next_look_ms: dict[str, int] = {}
        """When to read each tenant's queue. The tenant that was served last stands last."""
        self._quiet_until_ms: dict[str, int] = {}
        self._knows_tenants = False
        self._news = asyncio.Event()
        self._is_failing = False

    def look_at(self, tenant: str) -> None:
        self._next_look_ms[tenant] = 0
        self._wake()

    def look_again(self) -> None:
        """Has the store say which tenants are owed something."""
        self._knows_tenants = False
        self._wake()

    def _wake(self) -> None:
        self.at_rest.clear()
        self._news.set()

    async def run(self) -> None:
        """Cancel it to end it. What that cuts short is still owed."""
        try:
            # The reload or the start that made this sender may have mended what failed.
            await supervise(functools.partial(self._store.hurry, self._name))
            await supervise(self._keep_sending)
        finally:
            for task in self._under_way.values():
                task.cancel()
            await asyncio.gather(*self._under_way.values(), return_exceptions=True)
            await self.receiver.close()

    async def _keep_sending(self) -> None:
        self.look_again()
        while True:
            self._news.clear()
            if not self._knows_tenants:
                self._knows_tenants = True
                self._next_look_ms |= dict.fromkeys(await self._store.tenants(self._name), 0)
            now_ms = real_ms()
            due = (tenant for tenant, ms in self._next_look_ms.items() if ms <= now_ms)
            if (tenant := neediest(due, self._places.held, self._places.has_room)) is not None:
                await self._start_due(tenant)
                continue
            if not (self._under_way or self._news.is_set()):
                self.at_rest.set()
            delays = [(ms - now_ms) / 1000 for ms in self._next_look_ms.values() if ms > now_ms]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(delays, default=None)):
                    await self._news.wait()

    async def _start_due(self, tenant: str) -> None:
        del self._next_look_ms[tenant]
        # One of these may be settled during the read, which would then show it as it was.
        started = set(self._under_way)
        for each in await self._store.soonest(self._name, tenant, AT_ONCE):
            if each.key in started:
                continue
            due_ms = max(each.due_ms, self._quiet_until_ms.get(tenant, 0))
            if due_ms > real_ms() or not self._places.has_room(tenant):
                # News that came during the read asks for an earlier look.
                self._next_look_ms.setdefault(tenant, due_ms)
                return
            self._quiet_until_ms.pop(tenant, None)
            self._places.take(tenant, each.key)
            self.at_rest.clear()
            self._under_way[each.key] = task = asyncio.create_task(self._see_to(each))
            task.add_done_callback(functools.partial(self._ended, each))

    def _ended(self, notification: Notification, _: object) -> None:
        del self._under_way[notification.key]
        self._places.leave(notification.tenant, notification.key)
        self.look_at(notification.tenant)

    async def _see_to(self, notification: Notification) -> None:
        due_ms = None

        async def attempt() -> None:
            nonlocal due_ms
            due_ms = await self._try(notification)

        async def record() -> None:
            if due_ms is None:
                await self._store.remove(notification)
            else:
                await self._store.put_off(notification, due_ms)

        await supervise(attempt)
        # While the store is down only this is repeated, and not the request.
        await supervise(record)

    async def _try(self, notification: Notification) -> int | None:
        """Returns when to try again, if at all."""
        # The section may have been narrowed, or given to another tenant, since the event.
        if not self.receiver.webhook.covers(topic_in(notification.body)):
            self._drop(notification, "the webhook no longer covers it")
        elif refusal := await self.receiver.post(notification.id, notification.body):
            return self._refused(notification, refusal)
        else:
            self._store.outcomes[self._name, "delivered"] += 1
            if self._is_failing:
                log.warning("webhooks.%s: the receiver takes notifications again", self._name)
            self._is_failing = False
        return None

    def _refused(self, notification: Notification, refusal: "Refusal") -> int | None:
        now_ms, tries = real_ms(), notification.tries + 1
        quiet_ms = self._quiet_until_ms.get(notification.tenant, 0)
        if refusal.retry_after:
            asked_ms = round(min(refusal.retry_after, LONGEST_RETRY_AFTER) * 1000)
            self._quiet_until_ms[notification.tenant] = quiet_ms = max(quiet_ms, now_ms + asked_ms)
        if refusal.status == HTTPStatus.GONE or now_ms >= notification.expire_ms:
            self._drop(notification, f"try {tries} was its last ({refusal.cause})")
            return None
        self._store.outcomes[self._name, "retried"] += 1
        if not self._is_failing:
            log.warning("webhooks.%s: a try failed, and is repeated: %s", self._name, refusal.cause)
        self._is_failing = True
        due_ms = min(now_ms + round(delay_after(tries) * 1000), notification.expire_ms)
        return max(due_ms, quiet_ms)

    def _drop(self, notification: Notification, why: str) -> None:
        self._store.outcomes[self._name, "dropped"] += 1
        told = json.loads(notification.body)
        about = told["type"], told["data"]["session_id"], told["data"]["tenant"]
        log.error("webhooks.%s: dropped %s of session %r of %r: %s", self._name, *about, why)
