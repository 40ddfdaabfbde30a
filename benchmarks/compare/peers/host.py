"""What every peer's process shares: its settings, and a way for the driver to call a library."""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable

from benchmarks import tool

MODEL_URL = os.environ.get("PEER_MODEL_URL")
DATABASE = "peer.db"
_SIZE = int(os.environ.get("PEER_AGENT_SIZE", "0"))
INSTRUCTIONS, TOOLS = tool.instructions(_SIZE), tool.tools(_SIZE)


async def serve(turn: Callable[[str, str, Callable[[str], None]], Awaitable[None]]) -> None:
    """Serves `turn(session, text, emit)` as JSON lines on stdin and stdout.

    Only the first token and the finished text cross the pipe, so a library pays for no transport.
    """

    def say(**answer: object) -> None:
        print(json.dumps(answer), flush=True)

    async def run(session: str, text: str) -> None:
        parts: list[str] = []

        def emit(part: str) -> None:
            if not parts:
                say(session=session, first=True)
            parts.append(part)

        try:
            await turn(session, text, emit)
            say(session=session, text="".join(parts))
        except Exception as error:
            say(session=session, error=repr(error))

    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    say(ready=True)
    async with asyncio.TaskGroup() as turns:
        async for line in lines:
            request = json.loads(line)
            turns.create_task(run(request["session"], request["text"]))
