"""One turn through each interface, against the raw stream.

The reply has a token for every 100 bytes of the message, and 50 at least. The context is cleared
between turns, outside the timing. The raw stream stays open. A new stream is opened for one turn,
as a chat page's must be.
"""

import asyncio
import json
import random
import statistics
import subprocess
import time
import uuid
from collections.abc import Awaitable, Callable

import sojourn
from benchmarks.features.timing import elapsed_ms, median_ms
from benchmarks.rig import Rig
from benchmarks.script import check_reply, message
from benchmarks.server import HTTP, SERVICE, Server
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "bytes in the message", (100, 200_000), (100, 200_000)
TURNS = 50
RESET = pb.Command(reset=pb.ResetCommand())


async def measure(rig: Rig, size: int) -> dict[str, float]:
    script = [{"tokens": max(50, size // 100)}]
    text = message(script, "word " * (size // 5))

    async with Server(rig, HTTP) as server, sojourn.AsyncClient(server.address) as async_client:
        stream = await server.attach("raw stream")
        async_session = async_client.session("async SDK", agent="default")
        sync_client = rig.stack.enter_context(sojourn.Client(server.address))
        sync_session = sync_client.session("sync SDK", agent="default")

        web = rig.http(server.http_port)

        async def raw() -> None:
            check_reply((await stream.turn(text))[0], script)

        async def unary() -> None:
            reply = await server.run_turn("unary RunTurn", text, command_id=str(uuid.uuid4()))
            check_reply(reply, script)

        async def http() -> None:
            request = {"sessionId": "HTTP", "agent": {}, "input": {"text": text}}
            request["commandId"] = str(uuid.uuid4())
            async with web.post(f"{SERVICE}/RunTurn", json=request) as response:
                check_reply((await response.json())["turn"]["result"]["text"], script)

        async def new_stream() -> None:
            own = await server.attach("new stream")
            check_reply((await own.turn(text))[0], script)
            await own.close()

        async def page(path: str, delta: str, body: dict[str, object]) -> None:
            async with web.post(f"{path}/default", json=body) as response:
                lines = (await response.read()).splitlines()
            events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
            check_reply("".join(each["delta"] for each in events if each["type"] == delta), script)

        async def ai_sdk() -> None:
            parts = [{"type": "text", "text": text}]
            said = {"id": str(uuid.uuid4()), "role": "user", "parts": parts}
            await page("/ai-sdk", "text-delta", {"id": "AI SDK", "messages": [said]})

        async def ag_ui() -> None:
            said = {"id": str(uuid.uuid4()), "role": "user", "content": text}
            run = {"threadId": "AG-UI", "runId": said["id"]}
            await page("/ag-ui", "TEXT_MESSAGE_CONTENT", {**run, "messages": [said]})

        async def async_sdk() -> None:
            check_reply((await async_session.call(text)).text, script)

        def sync_sdk_ms() -> float:  # timed in its own thread, so that the hop does not count
            began = time.perf_counter()
            check_reply(sync_session.call(text).text, script)
            return (time.perf_counter() - began) * 1e3

        async def cli() -> None:
            command = ["sojourn", "run", "--server", server.address]
            process = await rig.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            output, _ = await process.communicate(text.encode())
            check_reply(output.decode().removesuffix("\n"), script)

        interfaces: dict[str, Callable[[], Awaitable[float]]] = {
            "raw stream": lambda: elapsed_ms(raw()),
            "new stream": lambda: elapsed_ms(new_stream()),
            "unary RunTurn": lambda: elapsed_ms(unary()),
            "HTTP": lambda: elapsed_ms(http()),
            "AI SDK": lambda: elapsed_ms(ai_sdk()),
            "AG-UI": lambda: elapsed_ms(ag_ui()),
            "async SDK": lambda: elapsed_ms(async_sdk()),
            "sync SDK": lambda: asyncio.to_thread(sync_sdk_ms),
        }
        samples: dict[str, list[float]] = {name: [] for name in interfaces}
        cpu = dict.fromkeys(interfaces, 0.0)
        # A shuffled order spreads the machine's noise over all of them.
        for name in random.Random(0).sample(list(interfaces) * TURNS, len(interfaces) * TURNS):
            before = server.cpu_seconds()
            samples[name].append(await interfaces[name]())
            cpu[name] += server.cpu_seconds() - before
            await server.stub.Submit(pb.SubmitRequest(session_id=name, command=RESET))
        medians = {name: statistics.median(values) for name, values in samples.items()}
        figures = {f"{name}: ms": value for name, value in medians.items()}
        raw_ms = medians.pop("raw stream")
        figures |= {f"{name}: % added": (ms / raw_ms - 1) * 100 for name, ms in medians.items()}
        figures["HTTP: times the server's CPU of unary"] = cpu["HTTP"] / cpu["unary RunTurn"]
        for name in ("AI SDK", "AG-UI"):
            figures[f"{name}: ms of the server's CPU"] = cpu[name] / TURNS * 1e3
            for stream_name in ("raw stream", "new stream"):
                figures[f"{name}: times that of a {stream_name}"] = cpu[name] / cpu[stream_name]
        return figures | {"`sojourn run`, whole process: ms": await median_ms(cli, 3)}
