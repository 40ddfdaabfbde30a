import subprocess
import sys

import pytest

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.models import ModelError, Models, demo
from tests.models.support import Recorder, prompt


@pytest.fixture
def models():
    return Models({"demo": Provider(api="demo")})


async def test_echo_streams_the_last_words_and_says_what_it_is(models):
    asked = prompt("Old", " New  words\n", pb.AssistantMessage(text="Hm"), model="demo:echo")
    reply = await models.complete(asked, sink := Recorder())
    assert reply.text == sink.text == f"{demo.NOTICE} New  words\n"
    assert "not a language model" in reply.text and sink.adds > 2
    assert (reply.model, reply.finish_reason) == ("demo:echo", pb.FINISH_REASON_STOP)


async def test_a_long_message_takes_no_more_pauses(models, monkeypatch):
    monkeypatch.setattr(demo, "PAUSE_SECONDS", 0)
    await models.complete(prompt("word " * 10_000, model="demo:echo"), sink := Recorder())
    assert sink.text.count("word") == 10_000 and sink.adds <= demo.MAX_PAUSES


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('refund {"amount": 5}\n', [("refund", '{"amount": 5}')]),
        ("refund {broken", [("refund", "{broken")]),
        ("refund it, please", []),
        ('pay {"amount": 5}', []),
    ],
)
async def test_echo_calls_only_an_offered_tool_that_is_spelled_out(models, text, calls):
    asked = prompt(text, model="demo:echo")
    asked.tools = [pb.ToolDefinition(name="refund")]
    reply = await models.complete(asked, Recorder())
    assert [(call.name, call.arguments_json) for call in reply.tool_calls] == calls
    assert reply.text == ("" if calls else demo.NOTICE + text)


async def test_there_is_no_other_demo_model(models):
    with pytest.raises(ModelError, match="echo") as caught:
        await models.complete(prompt(model="demo:wise"), Recorder())
    assert caught.value.reason == "MODEL_NOT_FOUND"


def test_the_demo_loads_no_http_library():
    code = """if True:
        import sys
        from sojourn_server import config, models
        models.Models(config.load({}).providers).warm(["demo"])
        print(sorted({"httpx", "aiohttp"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
