"""A server in this process, whose whole config a test replaces."""

import json

import grpc
import pytest

from sojourn_server import ConfigRefused
from sojourn_server.testing import Call
from tests.harness import Client, reason, send


def obedient(request):
    """Calls the tool that a message's first word names, with the JSON after it."""
    if request.messages[-1].role == "tool":
        return request.results[0].text
    name, _, arguments = request.text.partition(" ")
    if name in request.tools:
        return Call(name, json.loads(arguments or "{}"))
    return f"Told: {request.instructions}"


class Site:
    def __init__(self, folder, model, stack):
        self.folder, self.model, self._stack = folder, model, stack

    def config(self, agent=None, tokens=None, **keys):
        """`agent` has the default agent's keys. Each token's secret is its name."""
        tokens = {name: self._token(name) | each for name, each in (tokens or {}).items()}
        agents = keys.get("agents", {})
        default = {"model": "scripted:model", **agents.get("default", {}), **(agent or {})}
        return keys | {
            "listen": keys.get("listen", "127.0.0.1:0"),
            "store": str(self.folder / "sojourn.db"),
            "shutdown_grace": 0,
            "providers": {"scripted": self.model.provider(), **keys.get("providers", {})},
            "agents": agents | {"default": default},
            "tokens": tokens,
        }

    def _token(self, name):
        if not (file := self.folder / f"{name}.token").exists():
            file.write_text(name)
        return {"token_file": str(file)}

    async def reload(self, **config):
        return await self.server.reload(self.config(**config))

    async def faults(self, **config):
        with pytest.raises(ConfigRefused) as refusal:
            await self.reload(**config)
        return refusal.value.faults

    def bearing(self, token, **options):
        client = Client(self.server.address, token, **options)
        self._stack.push_async_exit(client)
        return client


async def said(client, text="hi", session_id="", **fields):
    """The reply to a message, by default in a new session."""
    result = (await client.run(text, session_id, **fields)).turn.result
    assert not result.HasField("failure"), result.failure
    return result.text


async def still_works(stream):
    assert not (await stream.submit(send("hi"))).HasField("failure")
    return (await stream.result()).text.startswith("Told")


async def ending(stream):
    """The status and the reason with which a stream ends."""
    with pytest.raises(grpc.aio.AioRpcError) as end:
        await stream.until(lambda: False)
    return end.value.code().name, reason(end.value)
