"""A conversation with a real model. `make live` runs it; pytest does not collect it by itself."""

import os
import socket
import subprocess
import time

import httpx
import pytest

from sojourn import v1 as pb
from tests.harness import Client, ServerProcess, kinds, send, steer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONFIG = """
    [providers.local]
    base_url = "{url}/v1"
    [agents.default]
    model = "local:{model}"
    temperature = 0
    max_output_tokens = 32
"""


@pytest.fixture
def model_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"serve {MODEL} --host 127.0.0.1 --port {port} --dtype float32"
    url, log = f"http://127.0.0.1:{port}", tmp_path / "model.log"
    with log.open("w") as output:
        command = [os.environ["TRANSFORMERS"], *options.split()]
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        while not is_up(url):
            assert process.poll() is None, log.read_text()
            time.sleep(0.5)
        yield url
    finally:
        process.kill()
        process.wait()


def is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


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
    await stream.until(lambda: len(stream.preview.split()) >= 4)
    print(f"model: {stream.preview}...")
    return stream.preview


@pytest.mark.timeout(1800)  # The first run downloads the model.
async def test_a_conversation_survives_a_steer_and_a_kill(model_url, tmp_path):
    with ServerProcess(tmp_path, CONFIG.format(url=model_url, model=MODEL)) as server:
        async with Client(server.address) as client:
            stream = await client.attach("s", agent={}, after_seq=0)
            await say(stream, send("My dog is called Biscuit. Say hello to my dog."))
            await answer(stream)

            asked = await say(stream, send("Write a long story about the sea."))
            seen = await a_few_words(stream)
            steered = await say(stream, steer("Stop. What is the capital of France?"))
            cut = await stream.next("assistant_message")
            assert steered.turn == asked.turn
            assert cut.finish_reason == pb.FINISH_REASON_INTERRUPTED and cut.text.startswith(seen)
            assert "Paris" in await answer(stream)

            question = send("Describe a forest in a long paragraph.")
            await say(stream, question)
            await a_few_words(stream)
            server.kill()
            print("[kill -9, and a new server]")
            server.start()
            before = stream.events
            stream = await client.attach("s", after_seq=before[-1].seq)
            assert (await stream.submit(question)).duplicate
            assert await answer(stream)
            assert "turn_recovered" in kinds(stream.events)

            await say(stream, send("What is my dog called?"))
            assert "Biscuit" in await answer(stream)
            assert await client.events() == before + stream.events
