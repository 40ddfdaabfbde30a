"""Keeps a sender for each webhook of the config, and keeps what is owed within its bounds."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sojourn_server.core.machine import Round
from sojourn_server.core.notifications import news_of
from sojourn_server.engine.observers import Observer
from sojourn_server.engine.webhooks.sender import Sender
from sojourn_server.store import SessionRef
from sojourn_server.store.notifications import Notifications, Owed

if TYPE_CHECKING:
    from sojourn_server.effects.receiver import Receiver

LOOK_EVERY = 30
CLOSING_SECONDS = 2
log = logging.getLogger(__name__)


class Notifier(Observer):
    def __init__(self, store: Notifications) -> None:
        self._store = store
        self._senders: dict[str, tuple[Sender, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    def follow(self, receivers: Mapping[str, "Receiver"]) -> None:
        """A webhook whose settings and secrets are the same goes on undisturbed."""
        for name, (sender, task) in list(self._senders.items()):
            if name not in receivers or receivers[name].settings != sender.receiver.settings:
                task.cancel()
                del self._senders[name]
        for name in receivers.keys() - self._senders.keys():
            sender = Sender(name, receivers[name], self._store)
            self._tasks.add(task := asyncio.create_task(sender.run()))
            task.add_done_callback(self._tasks.discard)
            self._senders[name] = sender, task
        self.look_again()

    async def close(self) -> None:
        """What is due gets a moment, or each stop would repeat or delay the last few."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                for sender, _ in list(self._senders.values()):
                    await sender.at_rest.wait()
        self.follow({})
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        for topic, _ in news_of(ref.tenant, decided):
            for sender, _task in self._senders.values():
                if sender.receiver.webhook.covers(topic):
                    sender.look_at(ref.tenant)

    def look_again(self) -> None:
        self._changed.set()

    async def keep_order(self) -> None:
        """With no webhook and nothing owed, it looks once and then waits for a reload."""
        while True:
            self._changed.clear()
            for name, (sender, _) in list(self._senders.items()):
                await self._store.take_over(name)
                # This also finds a commit that reported failure, and landed all the same.
                sender.look_again()
            for owed in (backlog := await self._store.owed()):
                await self._trim(owed)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY if backlog or self._senders else None):
                    await self._changed.wait()

    async def _trim(self, owed: Owed) -> None:
        count, webhook = 0, self._store.webhooks.get(owed.webhook)
        if webhook and owed.total > webhook.max_backlog:
            count = await self._store.trim(owed, webhook.max_backlog)
        elif not webhook and owed.expired:
            # Until then, another node or the next config may have the section.
            count = await self._store.drop_expired(owed)
        if count:
            why = "more than max_backlog were owed" if webhook else "their section is gone"
            what = f"the oldest {count:,} of the tenant {owed.tenant!r}"
            log.error("webhooks.%s: dropped %s: %s", owed.webhook, what, why)
