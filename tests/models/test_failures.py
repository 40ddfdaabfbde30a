"""Each failure has its kind, and a message that names the cause and keeps the secrets."""

import socket

import pytest

from sojourn_server.config import load
from sojourn_server.errors import Code, StartupError
from sojourn_server.models import ModelError, Overflow, Rejected
from sojourn_server.models.evidence import PROBE
from sojourn_server.testing import Reply
from tests.models.support import Recorder, prompt


async def failure_of(models, asked=None):
    with pytest.raises(ModelError) as caught:
        await models.complete(asked or prompt(), Recorder())
    return caught.value


def coded(code, **fields):
    return {"error": {"message": "No.", "code": code, **fields}}


@pytest.mark.parametrize(
    ("status", "error", "reason"),
    [
        (401, "Who are you?", "BAD_API_KEY"),
        (400, {"code": "Client error", "error": "Incorrect API key provided"}, "BAD_API_KEY"),
        (400, [{"error": {"message": "API key not valid."}}], "BAD_API_KEY"),
        (403, "Not in your region", "ACCESS_DENIED"),
        (404, "model 'm' not found", "MODEL_NOT_FOUND"),
        (400, "m is not a valid model ID", "MODEL_NOT_FOUND"),
        (400, "Model Not Exist", "MODEL_NOT_FOUND"),
        (402, "Pay up", "QUOTA_EXHAUSTED"),
        (429, coded(None, type="insufficient_quota"), "QUOTA_EXHAUSTED"),
        (429, coded("project_spend_limit_exceeded"), "QUOTA_EXHAUSTED"),
        (429, coded(0, details={"error_code": "enforced_spend_limit_reached"}), "QUOTA_EXHAUSTED"),
        (400, "Your credit balance is too low", "QUOTA_EXHAUSTED"),
        (307, "Moved", "PROVIDER_MISCONFIGURED"),
        (400, "The temperature in this image is unsafe", "REQUEST_REJECTED"),
        (413, "Too large", "REQUEST_REJECTED"),
        (404, "No endpoints found that support image input", "REQUEST_REJECTED"),
        (500, "image input is not supported", "REQUEST_REJECTED"),
    ],
)
async def test_a_lasting_failure_is_named_and_not_retried(model, connect, status, error, reason):
    model.add(Reply(status=status, error=error))
    failure = await failure_of(connect())
    assert (failure.reason, len([r for r in model.requests if r.text != PROBE])) == (reason, 1)
    # The probe is refused as well, so the conversation is not to blame.
    assert not isinstance(failure, Rejected)
    assert failure.message.startswith("p:m: ") and f"HTTP {status}" in failure.message


@pytest.mark.parametrize(
    ("error", "window"),
    [
        (coded("context_length_exceeded"), 0),
        ("This model's maximum context length is 65536 tokens. You asked for 70000.", 65536),
        ("prompt is too long: 210000 tokens > 200000 maximum", 200000),
        ("input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000", 200000),
        (coded(400, type="exceed_context_size_error", n_ctx=4096, n_prompt_tokens=5000), 4096),
        ({"error": "prompt too long; exceeded max context length by 120 tokens"}, 0),
        ({"message": "Prompt has 40000 tokens, too large for model with 32768 maximum"}, 32768),
        ("Please reduce the length of the messages or completion.", 0),
        ("The input token count (9000) exceeds the maximum number of tokens allowed (8192)", 8192),
        ("This model's maximum prompt length is 131072 but the request contains more", 131072),
        (coded(400, type="too_many_prompt_tokens"), 0),
        (coded(400, metadata={"raw": '{"error": {"message": "prompt is too long"}}'}), 0),
    ],
)
async def test_overflow_is_recognised(model, connect, error, window):
    model.add(Reply(status=400, error=error))
    failure = await failure_of(connect())
    assert isinstance(failure, Overflow) and failure.window == window


EXTRA = {"detail": [{"loc": ["body", "top_k"], "msg": "Extra inputs are not permitted"}]}


@pytest.mark.parametrize(
    ("profile", "error"),
    [
        ({"temperature": 0.2}, coded("unsupported_value", param="temperature")),
        ({"top_k": 4}, {"object": "error", "message": EXTRA}),
        ({"tool_choice": "required"}, 'tool_choice: type "any" is not supported'),
        ({"reasoning_effort": "max"}, coded("unsupported_value", param="reasoning.effort")),
        ({"max_output_tokens": 99999}, "max_tokens: 99999 > 8192, which is the maximum allowed"),
    ],
)
async def test_a_refused_profile_field_is_named_and_blames_no_content(
    model, connect, profile, error
):
    model.add(Reply(status=400, error=error))
    failure = await failure_of(connect(), prompt(profile=profile))
    assert (type(failure), failure.reason) == (ModelError, "PROFILE_REFUSED")
    assert f"value of {next(iter(profile))}:" in failure.message


@pytest.mark.parametrize(
    ("error", "setting"),
    [
        ("'max_tokens' is not supported. Use 'max_completion_tokens'.", "max_tokens_field"),
        ("Unknown field: stream_options", "stream_options = false"),
        ("Function tools are not supported here. Use /v1/responses.", "openai-responses"),
    ],
)
async def test_a_missing_provider_setting_is_named(model, connect, error, setting):
    model.add(Reply(status=400, error=error))
    failure = await failure_of(connect())
    assert type(failure) is ModelError and setting in failure.message.partition("It said")[0]


@pytest.mark.parametrize("body", [b"", b"<html>Bad gateway</html>", b"\xff\x00", b'{"error": '])
async def test_an_error_body_can_be_anything(model, connect, body):
    model.add(Reply(status=502, raw=[body]))
    failure = await failure_of(connect(retries=0))
    assert failure.failure.code == Code.UNAVAILABLE and "HTTP 502" in failure.message
    assert failure.message.isprintable() and "<" not in failure.message


async def test_the_models_output_is_not_quoted(model, connect):
    error = coded("tool_use_failed", message="tried 'private'", failed_generation="private")
    model.add(Reply(status=400, error=error))
    failure = await failure_of(connect(retries=0))
    assert failure.reason == "MALFORMED_REPLY" and "private" not in failure.message


async def test_secrets_are_scrubbed_and_the_message_is_bounded(model, connect, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sk-0123456789")
    url = model.url.replace("://", "://me:p%40ssword@") + "?key=query-secret-1"
    model.add(
        Reply(status=401, error="\x1b\ud83d p@ssword query-secret-1 " + "sk-0123456789" * 999)
    )
    failure = await failure_of(connect(base_url=url, api_key_env="TEST_KEY"))
    assert "check TEST_KEY" in failure.message and len(failure.failure.message) <= 800
    assert not any(secret in repr(failure) for secret in ("sk-", "ssword", "query-", "\\x1b"))


@pytest.mark.parametrize("key", ["", "two\nlines"])
async def test_no_request_is_sent_without_a_key(model, connect, monkeypatch, key):
    monkeypatch.setenv("TEST_KEY", key)
    failure = await failure_of(connect(api_key_env="TEST_KEY"))
    assert failure.reason == "MISSING_API_KEY" and "TEST_KEY" in failure.message
    assert not model.requests


async def test_nothing_listening(connect):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}"
        failure = await failure_of(connect(base_url=f"http://me:secret@{place}/v1"))
    assert failure.reason == "PROVIDER_UNREACHABLE"
    assert f"connect to {place} (nothing is listening)" in failure.message


async def test_an_unknown_provider(connect):
    assert (await failure_of(connect(), prompt(model="gone:m"))).reason == "PROVIDER_NOT_FOUND"


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"base_url": ""}, "base_url"),
        ({"base_url": "secret.example/v1"}, "base_url"),
        ({"base_url": "http://host:secret/v1"}, "base_url"),
        ({"api_key_env": "sk-secret"}, "api_key_env"),
        ({"api_key_env": "gsk_secret" + "a1" * 20}, "api_key_env"),
        ({"api_key_header": "Bearer secret"}, "header"),
        ({"headers": {"x-a": "secret\r\nx-b: 1"}}, "headers.x-a"),
    ],
)
def test_a_bad_section_is_refused_without_repeating_it(table, named):
    with pytest.raises(StartupError, match=f"providers.p: .*{named}") as caught:
        load({"providers": {"p": {"base_url": "http://host/v1"} | table}})
    assert "secret" not in str(caught.value)
