"""Calls that still run after a cancel or a timeout, since a thread cannot be stopped.

The journal says that they have ended, so the core no longer keeps other calls away from them.
"""

import asyncio
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.hooks import Context
from sojourn_server.tools import results
from sojourn_server.tools.tool import Tool


class Straggler(NamedTuple):
    tool: str
    task: asyncio.Task[None]
    """It ends when the function does."""
    alone: bool
    timeout: float


class Stragglers:
    def __init__(self) -> None:
        self._by_session: dict[tuple[str, str], list[Straggler]] = {}

    def add(self, context: Context, straggler: Straggler) -> None:
        key = context.tenant, context.session_id

        def remove(_: object) -> None:
            self._by_session[key].remove(straggler)
            if not self._by_session[key]:
                del self._by_session[key]

        self._by_session.setdefault(key, []).append(straggler)
        straggler.task.add_done_callback(remove)

    async def run_apart(self, tool: Tool, arguments_json: str, context: Context) -> pb.ToolResult:
        """Runs a call once no straggler of its session is in its way, as `alone` promises."""
        for straggler in list(self._by_session.get((context.tenant, context.session_id), ())):
            if tool.alone or straggler.alone:
                await asyncio.wait([straggler.task], timeout=straggler.timeout)
                if not straggler.task.done():
                    return results.failed(
                        f"Not run: an earlier call of {straggler.tool} is still running, "
                        "and the two must not overlap. It is safe to try again."
                    )
        return await tool.run(arguments_json, context)
