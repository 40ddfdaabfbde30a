"""A Chat Completions endpoint that costs as little as it can: `python -m benchmarks.model PORT`.

Given a second port and a PEM file with a key and its certificate, it also serves TLS there.
It follows the script in the newest message (see script.py), and refuses a history whose tool calls
and results do not pair up. GET /latest gives the messages of the last request, GET /tools the
names of its tools, and GET /steps how many requests it has had. All three leave out probes.
GET /strain?status=503 or /strain?rate=50 makes it fail or limit its rate, until GET /strain.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import ssl
import sys
import time
from typing import Any
from urllib.parse import parse_qsl

import msgspec
import uvloop

from benchmarks.script import MARK, Step, words

Json = dict[str, Any]
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
UNSCRIPTED: Step = {"tokens": 20}
PROBE_TOKENS = 16
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def is_probe(request: Json) -> bool:
    """Sojourn sends one now and then, to learn whether the model reads a whole prompt."""
    return PROBE_TOKENS in (request.get("max_tokens"), request.get("max_completion_tokens"))


def pairs_up(messages: list[Json]) -> bool:
    owed: set[str] = set()
    for message in messages:
        if message["role"] == "tool" and message["tool_call_id"] in owed:
            owed.remove(message["tool_call_id"])
        elif owed or message["role"] == "tool":
            return False
        elif calls := message.get("tool_calls"):
            owed = {call["id"] for call in calls}
    return not owed


def next_step(messages: list[Json]) -> Step:
    replies = 0
    for message in reversed(messages):
        replies += message["role"] == "assistant"
        if message["role"] == "user" and MARK in (text := text_of(message)):
            try:
                script, _ = json.JSONDecoder().raw_decode(text.rsplit(MARK, 1)[1])
            except ValueError:  # The server's probes hold only a part of a long message.
                return UNSCRIPTED
            return script[replies] if replies < len(script) else UNSCRIPTED
    return UNSCRIPTED


def whole(status: int, body: object, headers: str = "") -> bytes:
    data = json.dumps(body).encode()
    head = f"HTTP/1.1 {status} -\r\ncontent-type: application/json\r\ncontent-length: {len(data)}"
    return f"{head}\r\n{headers}\r\n".encode() + data


def event(data: str) -> bytes:
    raw = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(raw), raw)


class Strain:
    """An outage, or a rate limit that is a token bucket or has windows of one second."""

    def __init__(self, status: int = 0, rate: int = 0, window: int = 0, delay: int = 0) -> None:
        self.status, self.rate, self.window = status, rate, window
        self.headers = f"retry-after: {delay}\r\n" if delay else ""
        self.allowance, self.filled_at = float(rate), time.monotonic()

    def refusal(self) -> bytes | None:
        if self.status:
            return whole(self.status, {"error": {"message": "Service unavailable"}})
        if not self.rate:
            return None
        passed = time.monotonic() - self.filled_at
        passed = int(passed) if self.window else passed
        self.allowance = min(self.rate, self.allowance + passed * self.rate)
        self.filled_at += passed
        if self.allowance < 1:
            return whole(429, {"error": {"message": "Rate limit reached"}}, self.headers)
        self.allowance -= 1
        return None


class Model:
    def __init__(self) -> None:
        self.strain, self.requests, self.steps = Strain(), 0, 0
        self.ids = itertools.count(1)
        self.latest: list[Json] = []
        self.tools = b"[]"
        self.hangups: dict[str, float] = {}

    async def connection(self, source: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        reply = None
        try:
            while True:
                first, *lines = (await source.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
                headers = dict(line.split(": ", 1) for line in lines if line)
                body = await source.readexactly(int(headers.get("content-length", 0)))
                path, _, query = first.split()[1].partition("?")
                match path:
                    case "/strain":
                        self.strain = Strain(**{k: int(v) for k, v in parse_qsl(query)})
                        out.write(whole(200, self.requests))
                    case "/latest":
                        out.write(whole(200, self.latest))
                    case "/tools":
                        tools = json.loads(self.tools)
                        out.write(whole(200, [tool["function"]["name"] for tool in tools]))
                    case "/steps":
                        out.write(whole(200, self.steps))
                    case "/hangups":
                        out.write(whole(200, self.hangups))
                    case _:  # Reading goes on beside the reply, to see a hang-up at once.
                        reply = asyncio.create_task(self.complete(body, out))
        except (asyncio.IncompleteReadError, ConnectionError, ssl.SSLError):
            if reply:
                reply.cancel()
            out.close()

    async def complete(self, body: bytes, out: asyncio.StreamWriter) -> None:
        self.requests += 1
        if refusal := self.strain.refusal():
            out.write(refusal)
            return
        # Parsing hundreds of tools would make the model slower than the server that it serves.
        tools = bytes((fields := _FIELDS.decode(body)).pop("tools", b"[]"))
        request = {name: msgspec.json.decode(value) for name, value in fields.items()}
        messages = request["messages"]
        if not is_probe(request):
            self.latest, self.tools = messages, tools
            self.steps += 1
        if not (request.get("stream") and pairs_up(messages)):
            out.write(whole(400, {"error": {"message": "not a stream, or unpaired tool calls"}}))
            return
        step = next_step(messages)
        # Providers charge little for an image, however many bytes it takes.
        size = sum(len(text_of(m)) for m in messages) if len(body) > 2**20 else len(body)
        counted = (request.get("stream_options") or {}).get("include_usage")
        try:
            await self.stream(step, size // 4 if counted else None, out)
        except asyncio.CancelledError:
            self.hangups[step.get("label", "")] = time.monotonic()
            raise

    async def stream(self, step: Step, input_tokens: int | None, out: asyncio.StreamWriter) -> None:
        head = {"id": f"chatcmpl-{next(self.ids)}", "object": "chat.completion.chunk"}
        opening = json.dumps(head | {"created": 1, "model": "fake"})[:-1]

        def chunk(delta: str, finish: str = "null") -> bytes:
            choice = f'{{"index": 0, "delta": {delta}, "finish_reason": {finish}}}'
            return event(f'{opening}, "choices": [{choice}]}}')

        out.write(STREAM_HEAD)
        pending = [chunk('{"role": "assistant", "content": ""}')]
        for word in words(step):
            text = f"{time.monotonic():.4f} " if "stamped" in step else word
            pending.append(chunk(f'{{"content": "{text}"}}'))
            if "gap_ms" in step:
                out.write(b"".join(pending))
                pending.clear()
                await asyncio.sleep(step["gap_ms"] / 1000)
        if "text" in step:
            pending.append(chunk(json.dumps({"content": step["text"] * step.get("times", 1)})))
        calls = [call for call in step.get("calls", []) for _ in range(call.get("times", 1))]
        for index, call in enumerate(calls):
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
            entry = {"index": index, "id": f"call_{next(self.ids)}", "type": "function"}
            pending.append(chunk(json.dumps({"tool_calls": [entry | {"function": function}]})))
        pending.append(chunk("{}", '"tool_calls"' if calls else '"stop"'))
        if input_tokens is not None:
            usage = {"prompt_tokens": input_tokens, "completion_tokens": step.get("tokens", 1)}
            usage["total_tokens"] = sum(usage.values())
            pending.append(event(f'{opening}, "choices": [], "usage": {json.dumps(usage)}}}'))
        out.write(b"".join(pending) + event("[DONE]") + b"0\r\n\r\n")


async def main(port: str, tls_port: str = "", pem: str = "") -> None:
    listen = functools.partial(asyncio.start_server, Model().connection, "127.0.0.1", backlog=4096)
    async with contextlib.AsyncExitStack() as servers:
        if tls_port:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            await servers.enter_async_context(await listen(int(tls_port), ssl=context))
        await (await listen(int(port))).serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
