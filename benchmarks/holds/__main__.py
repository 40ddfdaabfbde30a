"""python -m benchmarks.holds [WORD ...] runs the cases whose names have one of the words."""

import asyncio
import json
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from sojourn_server.testing import Call, Reply, Request, ScriptedModel
from tests.harness import Client, ServerProcess, command, model_config, send

TOOLS = ("longest_hold", "query", "take", "give")
WORDS = 6_000_000
Case = Callable[[], Awaitable[Any]]


class Rig:
    def __init__(self) -> None:
        self.cues: list[Reply] = []
        self.client: Any = None

    def script(self, _: Request) -> Reply:
        return self.cues.pop(0) if self.cues else Reply("ok")

    async def turn(self, *cues: Reply, text: str = "go", session_id: str = "", **more: Any) -> str:
        self.cues[:] = cues
        result = (await self.client.run(text, session_id, **more)).turn.result
        return str(result.failure.reason)

    async def call(self, name: str, count: int = 1, session_id: str = "", **arguments: Any) -> str:
        return await self.turn(Reply(calls=[Call(name, arguments)] * count), session_id=session_id)

    async def file(self, media_type: str, data: bytes) -> None:
        files = [{"media_type": media_type, "data": data}]
        await self.client.RunTurn(agent={}, input={"attachments": files})

    async def longest_hold(self) -> str:
        session = (await self.client.CreateSession(agent={})).session.id
        await self.call("longest_hold", session_id=session)
        results = (event.tool_finished.result for event in await self.client.events(session))
        return "".join(result.content for result in results)

    async def commands(self, count: int, text: str) -> None:
        stream = await self.client.attach(agent={})
        await stream.submit(command(pause={}))
        session = stream.session.id
        sent = (self.client.submit(send(text), session) for _ in range(count))
        await asyncio.gather(*sent, return_exceptions=True)

    async def remember(self) -> None:
        for page in range(5):
            facts = (f"fact {page} {n} " + "some words here " * 12 for n in range(1000))
            await self.turn(Reply(calls=[Call("remember", {"text": fact}) for fact in facts]))


def cases(rig: Rig) -> dict[str, Case]:
    client, turn, call = rig.client, rig.turn, rig.call

    def typed(schema: object, answer: object) -> Awaitable[str]:
        options = {"output_schema_json": json.dumps(schema)}
        return turn(Reply([json.dumps(answer)]), options=options)

    def nested(depth: int, where: object) -> object:
        return nested(depth - 1, {"args": [where], "op": "not"}) if depth else where

    def cron(expression: str) -> Awaitable[Any]:
        spec = {"cron": {"expression": expression}, "input": {"text": "go"}}
        loop = command(start_loop={"spec": spec | {"limits": {"max_iterations": 1}}})
        return client.submit(loop, "result")  # type: ignore[no-any-return]

    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    wide = {"properties": {f"p{n}": {"minimum": n} for n in range(9000)}}
    patterns = {"properties": {f"p{n}": {"pattern": f"^[a-z]+{n}$"} for n in range(3000)}}
    tools = [
        {"name": f"t{n}", "parameters_json": json.dumps({"title": f"{n}"})} for n in range(256)
    ]
    return {
        "a plain turn": turn,
        "a 30 MB message": lambda: turn(text="word " * WORDS, session_id="text"),
        "a search of that message": lambda: client.SearchSession(session_id="text", query="zz"),
        "the events of that message": lambda: client.events("text"),
        "a preview of that message": lambda: client.PreviewRequest(session_id="text"),
        "a 30 MB message in Greek": lambda: turn(text="λέξη " * (WORDS // 2)),
        "a 30 MB text file": lambda: rig.file("text/plain", "λέξη\r\n".encode() * (WORDS // 2)),
        "a 30 MB image": lambda: rig.file("image/png", b"\x89PNG" + os.urandom(5 * WORDS)),
        "a 30 MB result": lambda: call("give", session_id="result", words=WORDS),
        "a search of that result": lambda: client.SearchSession(session_id="result", query="zz"),
        "a million labels": lambda: turn(metadata={str(n): "v" for n in range(10**6)}),
        "19,000 denied tools": lambda: turn(options={"deny_tools": ["t"] * 19_000}),
        "256 client tools": lambda: turn(agent={"client_tools": tools}),
        "256 messages of 1 MB at once": lambda: rig.commands(256, "word " * 200_000),
        "a reply of 1,000 calls": lambda: call("take", 1000, value=1),
        "8 MiB of text in arguments": lambda: call("take", value="word " * 1_600_000),
        "99,000 values in arguments": lambda: call("take", value=[{"a": 1}] * 49_000),
        "2 million values in arguments": lambda: call("take", value=[{}] * 2_000_000),
        "arguments 60 unions deep": lambda: call("query", where=nested(60, {"field": "a"})),
        "wrong arguments 60 unions deep": lambda: call("query", where=nested(60, {})),
        "a reply of 300,000 chunks": lambda: turn(Reply(["a "] * 300_000)),
        "a reply of 15 MB": lambda: turn(Reply(["word " * 2000] * 1500)),
        "a schema of doubling references": lambda: typed(
            {"$defs": doubling, "$ref": "#/$defs/0"}, 1
        ),
        "a schema of 9,000 properties": lambda: typed(wide, {}),
        "a schema of 3,000 patterns": lambda: typed(patterns, {}),
        "a schema that 90,000 items break": lambda: typed({"items": False}, [1] * 90_000),
        "a schema with a slow pattern": lambda: typed({"pattern": "a[ab]{999}c"}, "ab" * 10**5),
        "a cron time that never comes": lambda: cron("* * */31 2 1#5"),
        "5,000 memories": rig.remember,
        "64 recalls of those memories": lambda: call("recall", 64, query="fact"),
        "a page of 1,000 sessions": lambda: client.ListSessions(page_size=1000),
    }


async def measure(rig: Rig, address: str, words: list[str]) -> None:
    async with Client(address) as rig.client:
        await rig.call("give", words=1)
        await rig.longest_hold()
        for name, case in cases(rig).items():
            if words and not any(word in name for word in words):
                continue
            began = time.monotonic()
            try:
                outcome = await case()
            except grpc.aio.AioRpcError as error:
                outcome = error.code().name
            took, ending = time.monotonic() - began, outcome if isinstance(outcome, str) else ""
            print(f"{name:34}{took:5.1f} s {ending:17}{await rig.longest_hold()}", flush=True)


def main() -> None:
    rig = Rig()
    with ScriptedModel(rig.script) as model, tempfile.TemporaryDirectory() as folder:
        config = model_config(model) + f'tools = {list(TOOLS)}\nmemory = "agent"\n'
        config += "max_tool_calls = 1000\n"
        config += "".join(f'[tools.{t}]\npython = "benchmarks.holds.tools:{t}"\n' for t in TOOLS)
        paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with ServerProcess(Path(folder), config, paths) as server:
            asyncio.run(measure(rig, server.address, sys.argv[1:]))


if __name__ == "__main__":
    main()
