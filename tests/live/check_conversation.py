"""Conversations with a real model. `make live` runs them; pytest does not collect them itself."""

import json
import subprocess
import sys

import pytest

from sojourn import v1 as pb
from tests.acting.support import approve
from tests.harness import Client, ServerProcess, kinds, send, steer
from tests.live.conftest import WINDOW
from tests.models.support import APIS

pytestmark = pytest.mark.timeout(3600)

CONFIG = """
    [providers.local]
    api = "{api}"
    vendor = "{vendor}"
    base_url = "{url}/v1"
    idle_timeout = 900
    [agents.default]
    model = "local:small"
    instructions = "You are a helpful assistant."
    temperature = 0
    max_output_tokens = 96
    [agents.forecaster]
    instructions = "You are a helpful assistant."
    tools = ["get_weather"]
    temperature = 0
    max_output_tokens = 48
    [tools.get_weather]
    python = "weather:get_weather"
    review = "always"
"""
TOOL = '''
def get_weather(city: str):
    """Gets the weather in a city."""
    with open("calls", "a") as calls:
        print(city, file=calls)
    return "It is sunny, at 21 degrees."
'''


@pytest.fixture(params=APIS)
def server(request, model_server, tmp_path):
    (tmp_path / "weather.py").write_text(TOOL)
    with ServerProcess(tmp_path, CONFIG.format(api=request.param, **model_server)) as process:
        yield process


async def say(stream, command):
    ack = await stream.submit(command)
    assert not ack.HasField("failure"), ack
    kind = command.WhichOneof("kind")
    print(f"\n{kind}: {getattr(command, kind).input.text}")
    return ack


async def answer(stream):
    result = await stream.result()
    print(f"model: {result.text}")
    assert result.status == pb.TURN_STATUS_COMPLETED, result
    assert result.usage.input_tokens and result.usage.output_tokens
    return result.text


async def a_few_words(stream):
    await stream.until(lambda: len(stream.preview.split()) >= 2)
    print(f"model: {stream.preview}...")
    return stream.preview


def restart(server):
    server.kill()
    print("[kill -9, and a new server]")
    server.start()


def test_the_server_tells_its_window(model_server, tmp_path):
    (tmp_path / "weather.py").write_text(TOOL)
    (tmp_path / "sojourn.toml").write_text(CONFIG.format(api="openai-chat", **model_server))
    command = [sys.executable, "-m", "sojourn_server", "check"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"its window is {WINDOW} tokens" in checked.stdout, checked


async def test_a_call_waits_through_a_kill_for_its_approval(server):
    async with Client(server.address) as client:
        stream = await client.attach("s", agent={"name": "forecaster"}, after_seq=0)
        await say(stream, send("Get the weather in the city of Paris."))
        reply = await stream.next("assistant_message")
        assert [call.name for call in reply.tool_calls] == ["get_weather"], reply
        (wait,) = (await client.until(lambda session: session.waits)).waits
        print(f"review: {wait.review.call.arguments_json}")
        assert not (server.folder / "calls").exists()

        restart(server)
        stream = await client.attach("s", after_seq=stream.events[-1].seq)
        assert not (await stream.submit(approve(wait))).HasField("failure")
        assert await answer(stream)
        city = json.loads(wait.review.call.arguments_json)["city"]
        assert (server.folder / "calls").read_text() == f"{city}\n"


async def test_a_reply_is_steered_and_then_cut_by_a_kill(server):
    async with Client(server.address) as client:
        stream = await client.attach("s", agent={}, after_seq=0)
        asked = await say(stream, send("Write a long story about the sea."))
        seen = await a_few_words(stream)
        turn = steer("Stop. Describe a forest in one sentence of ten words.")
        assert (await say(stream, turn)).turn == asked.turn
        cut = await stream.next("assistant_message")
        assert cut.finish_reason == pb.FINISH_REASON_INTERRUPTED and cut.text.startswith(seen)

        await a_few_words(stream)
        restart(server)
        before = stream.events
        stream = await client.attach("s", after_seq=before[-1].seq)
        assert (await stream.submit(turn)).duplicate
        assert await answer(stream)
        assert "turn_recovered" in kinds(stream.events)
        assert await client.events() == before + stream.events
