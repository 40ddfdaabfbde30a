"""Streams recorded from real providers, from the folder that SOJOURN_RECORDED_STREAMS names.

It holds chat/, responses/ and anthropic/, with NAME.sse and the expected NAME.json in each.
"""

import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest

from sojourn import v1 as pb
from sojourn_server.models import ModelError
from sojourn_server.models.failures import ProviderError
from sojourn_server.models.output import Output
from sojourn_server.models.remote import DIALECTS
from sojourn_server.testing import Reply
from tests.models.support import Recorder, answered, prompt

FOLDER = os.environ.get("SOJOURN_RECORDED_STREAMS")
API_OF = {"chat": "openai-chat", "responses": "openai-responses", "anthropic": "anthropic"}


def splits(body):
    yield [body]
    yield [body[i : i + 1] for i in range(len(body))]
    chance = random.Random(len(body))
    for ending in (b"\n", b"\r\n", b"\r"):
        text = body.replace(b"\r\n", b"\n").replace(b"\n", ending)
        cuts = sorted(chance.sample(range(len(text)), len(text) // 20))
        yield [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)]) if a < b]


def check(reply, sink, expected, body):
    if b'"commentary"' in body:  # The vendor's SDK, which wrote the result, counts it as text.
        expected = expected | {"text": "", "reasoning": expected["reasoning"] + expected["text"]}
    assert sink.text == expected["text"] + expected.get("refusal", "")
    assert sink.reasoning == expected["reasoning"]
    assert (reply is None) == expected["error"]
    if reply is None:
        return
    assert (reply.text, reply.reasoning) == (sink.text, sink.reasoning)
    for call, wanted in zip(reply.tool_calls, expected["tool_calls"], strict=True):
        assert call.name == wanted["name"]
        if wanted["arguments"] is None:
            assert call.incomplete and call.arguments_json == wanted["raw_arguments"]
        else:
            assert json.loads(call.arguments_json) == wanted["arguments"]
            assert call.incomplete == (expected["stop"] == "max_tokens")
    if "refusal" in expected or expected["stop"] in ("refusal", "content_filter"):
        assert reply.finish_reason == pb.FINISH_REASON_REFUSED
    elif expected["stop"] in ("length", "model_length", "max_tokens", "incomplete"):
        assert reply.finish_reason == pb.FINISH_REASON_LENGTH
    else:
        done = pb.FINISH_REASON_TOOL_CALLS if reply.tool_calls else pb.FINISH_REASON_STOP
        assert reply.finish_reason == done
    check_usage(reply, expected, body)


def check_usage(reply, expected, body):
    assert reply.HasField("usage") == bool(expected["input_tokens"] or expected["output_tokens"])
    kinds = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    assert reply.usage.input_tokens == sum(expected.get(kind) or 0 for kind in kinds)
    # Output includes reasoning, which some providers count in the total alone.
    totals = [0, *re.findall(rb'"total_tokens": ?(\d+)', body)]
    rest = int(totals[-1]) - reply.usage.input_tokens
    assert reply.usage.output_tokens == max(expected["output_tokens"] or 0, rest)


if FOLDER:
    RECORDINGS = sorted(Path(FOLDER).glob("*/*.sse"))
    assert RECORDINGS, f"{FOLDER} holds no recordings"

    @pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
    async def test_a_recording_gives_its_result_however_it_is_split(path, model, connect):
        api, body = API_OF[path.parent.name], path.read_bytes()
        expected = json.loads(path.with_suffix(".json").read_text())
        for reads in splits(body):
            reader = DIALECTS[api].reader(Output(sink := Recorder()))
            try:
                for read in reads:
                    reader.feed(read)
            except ProviderError:
                check(None, sink, expected, body)
            else:
                assert reader.finish is not None
                check(reader.message(()), sink, expected, body)

        model.add(Reply(raw=[body]))
        models = connect(api, retries=0)
        try:
            reply = await models.complete(prompt(), sink := Recorder())
        except ModelError:
            reply = None
        check(reply, sink, expected, body)

        if reply:  # what it kept goes back whole
            sent = models.render(prompt("Hello", *answered(reply), "Go on"))
            for opaque in re.findall(rb'"(?:signature|data)": ?"([^"]+)"', body):
                assert opaque in sent
            assert (b'"encrypted_content":"' in body) == (b'"encrypted_content":"' in sent)
