"""A turn in which one reply makes tool calls, through the async SDK.

CPU time includes the MCP server's, which is a child of Sojourn's process.
"""

import asyncio
import statistics
import sys

import sojourn
from benchmarks.features.timing import elapsed_ms
from benchmarks.rig import PATIENCE, Rig
from benchmarks.script import calling, message
from benchmarks.server import Server
from benchmarks.tool import add

UNIT, SIZES, QUICK = "parallel calls", (1, 5, 50), (1, 50)
TURNS = 15
SECTIONS = f"""
[agents.mcp]
model = "bench:fake"
tools = ["remote"]
[agents.bare]
model = "bench:fake"
[agents.worker]
model = "bench:fake"
tools = ["adders"]
[workers.adders]
[mcp.remote]
command = ["{sys.executable}", "-m", "benchmarks.features.mcp_server"]
env_from = {{ PYTHONPATH = "PYTHONPATH" }}
review = "never"
"""


async def measure(rig: Rig, size: int) -> dict[str, float]:
    async def wall_and_cpu_ms(session: sojourn.AsyncSession, tool: str) -> tuple[float, float]:
        before = server.cpu_seconds()
        wall_ms = await elapsed_ms(session.call(message(calling(tool, size))))
        cpu_ms = (server.cpu_seconds() - before) * 1e3
        results = [each["content"] for each in await rig.ask_model("/latest")][-size:]
        assert results == [str(3 + index) for index in range(size)], results
        await session.reset()
        return wall_ms, cpu_ms

    figures = {}
    async with Server(rig, sections=SECTIONS) as server, sojourn.AsyncClient(server.address) as sdk:
        tool_of_worker = sojourn.Tool(add, name="worker_add")
        worker = sojourn.Worker("adders", [tool_of_worker], server.address, slots=64)
        serving = asyncio.create_task(worker.serve())
        await asyncio.to_thread(worker.connected.wait, PATIENCE)
        for name, session, tool in (
            ("Python", sdk.session(), "add"),
            ("MCP", sdk.session(agent="mcp"), "remote_add"),
            ("client", sdk.session(agent="bare", tools=[add]), "add"),
            ("worker", sdk.session(agent="worker"), "worker_add"),
        ):
            samples = [await wall_and_cpu_ms(session, tool) for _ in range(TURNS)]
            figures[f"{name} tool: ms a turn"] = statistics.median(wall for wall, _ in samples)
            figures[f"{name} tool: CPU ms a turn"] = statistics.median(cpu for _, cpu in samples)
        worker.drain()
        await serving
    return figures
