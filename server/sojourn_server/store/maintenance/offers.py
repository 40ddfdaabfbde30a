"""The tools that workers last offered, read without a server."""

import contextlib

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.store.maintenance.view import open_view
from sojourn_server.store.schema import NoStore

_FIRST_FORMAT_WITH_WORKERS = 2


async def last_offered(config: Config, name: str) -> list[pb.ToolDefinition]:
    """It is empty where no worker of the section has ever connected."""
    with contextlib.suppress(NoStore):
        async with open_view(config) as view:
            if view.version >= _FIRST_FORMAT_WITH_WORKERS:
                for (body,) in await view.fetch(
                    "SELECT body FROM worker_tools WHERE name = $1", name
                ):
                    return list(pb.WorkerOffer.FromString(body).tools)
    return []
