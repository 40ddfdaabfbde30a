"""Chooses whose calls a section's free slots go to."""

import collections
from collections.abc import Collection

from sojourn_server.shares import neediest, within_share
from sojourn_server.store.workers import IndexedCall, WorkerRecords


class Rota:
    def __init__(self, name: str, records: WorkerRecords) -> None:
        self._name = name
        self._records = records
        self.shared = self.alone = False
        # The tenants with calls that wait. The one that was served last stands last.
        self._order: dict[str, None] = {}

    async def next_calls(
        self,
        tools: Collection[str],
        skipped: Collection[int],
        held: collections.Counter[str],
        free: int,
        limit: int,
    ) -> tuple[list[IndexedCall], bool]:
        """Up to `limit` calls for the `free` slots, and whether more may be waiting."""
        waiting = dict.fromkeys(await self._records.waiting_tenants(self._name))
        self._order = {tenant: None for tenant in self._order if tenant in waiting} | waiting
        line, chosen = dict(self._order), list[IndexedCall]()
        read: dict[str, collections.deque[IndexedCall]] = {}

        def has_room(tenant: str) -> bool:
            return not self.shared or within_share(held[tenant], free - len(chosen))

        while len(chosen) < limit and (tenant := neediest(line, held.__getitem__, has_room)):
            if tenant not in read:
                most = limit - len(chosen) + 1
                calls = await self._records.waiting(
                    self._name, tenant, tools, skipped, most, alone=self.alone
                )
                read[tenant] = collections.deque(calls)
            del line[tenant]
            if read[tenant]:
                chosen.append(read[tenant].popleft())
                held[tenant] += 1
                self._order[tenant] = self._order.pop(tenant)
            if read[tenant]:
                line[tenant] = None
        return chosen, bool(line)
