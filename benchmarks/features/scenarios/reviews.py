"""One reply whose calls all need a review, approved one at a time on a stream."""

from benchmarks.rig import Rig
from benchmarks.script import calling, message
from benchmarks.server import Server
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "reviewed calls", (10, 100, 1000), (10, 100)
SECTIONS = """
[agents.careful]
model = "bench:fake"
tools = ["checked"]
[tools.checked]
python = "benchmarks.tool:add"
review = "always"
"""


async def measure(rig: Rig, size: int) -> dict[str, float]:
    async def cpu_ms(session_id: str) -> float:
        agent = pb.AgentSpec(name="careful")
        await server.stub.CreateSession(pb.CreateSessionRequest(session_id=session_id, agent=agent))
        stream, before = await server.attach(session_id), server.cpu_seconds()
        await stream.submit(send={"input": {"text": message(calling("checked", size))}})
        waiting: list[str] = []
        busy = False
        async for update in stream.until_turn_ends():
            if update.event.HasField("wait_started"):
                waiting.append(update.event.wait_started.wait.id)
            busy &= not update.event.HasField("tool_finished")
            if waiting and not busy:
                busy = True
                review = {"wait_id": waiting.pop(), "decision": pb.DECISION_APPROVE}
                await stream.submit(review=review)
        return (server.cpu_seconds() - before) * 1e3

    async with Server(rig, sections=SECTIONS) as server:
        least = min([await cpu_ms(f"s{number}") for number in range(3)])
    return {"CPU ms a turn": least, "CPU ms a call": least / size}
