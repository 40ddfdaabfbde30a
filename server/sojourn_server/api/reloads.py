"""Has this node read its config again, and then the others."""

import asyncio
from collections.abc import Awaitable, Callable

from sojourn import v1 as pb
from sojourn_server.background import finished
from sojourn_server.core.authority import Actor
from sojourn_server.errors import Fault
from sojourn_server.store.leases import Leases


class Reloads:
    def __init__(
        self,
        here: Callable[[], Awaitable[pb.NodeReload]],
        there: Callable[[str], Awaitable[pb.NodeReload]],
        leases: Leases,
    ) -> None:
        self._here = here
        self._there = there
        self._leases = leases

    async def reload_config(
        self, actor: Actor, request: pb.ReloadConfigRequest
    ) -> pb.ReloadConfigResponse:
        # A caller who hangs up must not leave the nodes on different configs.
        return pb.ReloadConfigResponse(nodes=await finished(self._reload(request)))

    async def _reload(self, request: pb.ReloadConfigRequest) -> list[pb.NodeReload]:
        own = await self._here()
        if own.faults or request.this_node_only:
            return [own]
        others = await self._leases.other_addresses()
        return [own, *await asyncio.gather(*map(self._ask, others))]

    async def _ask(self, address: str) -> pb.NodeReload:
        try:
            return await self._there(address)
        except Fault as fault:
            cause = "it does not answer" if fault.reason == "NODE_UNREACHABLE" else fault.message
            return pb.NodeReload(address=address, faults=[f"it may not have reloaded: {cause}"])
