"""Request options are recorded, and the credentials among them reach only the provider."""

import json
import logging
import re
import urllib.parse
import zlib

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.testing import Gate, Reply
from tests.change.support import PRIVATE, exported, last_reply, rebuilt


@pytest.mark.parametrize(
    "option",
    [
        {"wibble": "Any text."},
        {"metadata": {"trace_name": "support", "tags": ["a", 1.5, True]}},
        {"logit_bias": {"50256": -100}, "weights": {"A b": "c"}},
        {"tools": [{"type": "mcp", "server_label": "a", "server_url": "https://example.com/mcp"}]},
    ],
)
def test_an_option_is_rebuilt_after_the_config_has_lost_it(start, option):
    client, model = start(api="openai-responses", extra_body=option)
    client.session("s", agent="default").call("Hi.")
    client, _ = start(extra_body={"wibble": "Other text."})
    request = last_reply(client.session("s"))
    assert request.exact and request.body == model.requests[0].raw


def test_options_that_only_look_like_credentials_are_kept(start):
    options = {"prompt_cache_key": "tenant-0123456789abcdef", "filter": {"key": "region"}}
    options["server_url"] = "https://example.com/documentation-search/v1/mcp"
    client, _ = start(extra_body=options | {"tokenizer": {"eos_token": "<|end|>"}})
    (session := client.session("s", agent="default")).call("Hi.")
    assert last_reply(session).exact


@pytest.mark.parametrize(
    "option",
    [
        {"wibble": {"secret_env": "WIBBLE"}},
        {"gates": [{"open": True, "with": {"secret_env": "WIBBLE"}}]},
        # A program read this one from the environment itself.
        {"wibble": f"Key {PRIVATE}"},
        {"authorization_token": PRIVATE},
        {"pin_secret": 47114711},
        {"headers": {"x-pin": "zq7"}},
        {"server_url": f"https://ann:{PRIVATE}@example.com/mcp"},
        {"server_url": f"https://example.com/mcp?token={PRIVATE}"},
        {"server_url": f"https://example.com/s/{PRIVATE}0aZ9/mcp"},
        {"note": f"The key is {PRIVATE}-key"},
        {"aws_secret_access_key": PRIVATE},
        {"aws_session_token": PRIVATE},
        {"vertex_credentials": {"private_key": PRIVATE}},
        {"authentication": {"type": "api_key", "key": PRIVATE}},
        {"authentication": {"connection_string": PRIVATE}},
    ],
)
def test_credentials_are_neither_stored_nor_returned(start, option, monkeypatch):
    monkeypatch.setenv("SOME_KEY", f"{PRIVATE}-key")
    if "wibble" in option or "gates" in option:
        monkeypatch.setenv("WIBBLE", PRIVATE)
    provider = {"api_key_env": "SOME_KEY", "headers": {"x-gateway": f"{PRIVATE}-header"}}
    script, config = [Reply(["Once ", gate := Gate()])], {"providers": {"scripted": provider}}
    client, model = start(script, config=config, extra_body={"more": option})
    turn = (session := client.session("s", agent="default")).cast("Hi.")
    gate.reached.wait()
    (under_way,) = rebuilt(session)
    gate.open()
    session.wait(turn)
    request = last_reply(session)
    assert (request.exact, list(request.gaps)) == (False, [pb.REQUEST_GAP_CREDENTIALS])
    preview = session.preview_request("Hi.").body_json.encode()
    secret = re.compile(rf'{PRIVATE}|"zq7"|47114711'.encode())
    assert b"[secret]" in request.body and secret.search(model.requests[0].raw)
    for data in (request.body, under_way.body, preview, exported(session)):
        assert not secret.search(data)


def test_a_variable_that_happens_to_match_takes_no_hosted_tools_name(start, monkeypatch):
    labels = ["customer-support-docs", "customer-support-crm"]
    monkeypatch.setenv("OTEL_SERVICE_NAME", "customer-support")
    monkeypatch.setenv("SEARCH_TOOL", "web_search_preview")
    tools = [{"type": "mcp", "server_label": x, "server_url": "https://a.test"} for x in labels]
    tools.append({"type": "web_search_preview"})
    client, model = start(api="openai-responses", extra_body={"tools": tools})
    (session := client.session("s", agent="default")).call("Hi.")
    assert model.requests[0].hosted_tools == tools
    assert {*labels, "web_search"} <= {*session.info().agent.tools.names}


def test_no_refusal_checksum_or_log_tells_of_a_credential(start, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "sojourn_server")
    (file := tmp_path / "key").write_text(f"Key {PRIVATE}\n")
    client, model = start(
        lambda request: Reply(status=400, error=f"Bad wibble: {request.body['wibble'][4:]}"),
        extra_body={"wibble": {"secret_file": str(file)}},
    )
    with pytest.raises(sojourn.TurnFailedError, match=r"Bad wibble: \[secret\]"):
        (session := client.session("s", agent="default")).call("Hi.")
    assert model.requests[0].body["wibble"] == f"Key {PRIVATE}"
    data, checksum = exported(session), zlib.crc32(model.requests[0].raw).to_bytes(4, "little")
    assert PRIVATE.encode() not in data and checksum not in data and b"127.0.0.1" not in data
    assert str(file).encode() not in data and PRIVATE not in caplog.text


@pytest.mark.parametrize("spell", [json.dumps, urllib.parse.quote, ascii])
def test_a_credential_that_a_refusal_quotes_in_another_spelling_is_hidden(start, tmp_path, spell):
    (file := tmp_path / "key").write_text(f'{{"id": "ä\\{PRIVATE}+/="}}')
    client, _ = start(
        lambda request: Reply(status=400, error=f"Bad wibble: {spell(request.body['wibble'])}"),
        extra_body={"wibble": {"secret_file": str(file)}},
    )
    with pytest.raises(sojourn.TurnFailedError, match=r"Bad wibble: .?\[secret\]"):
        (session := client.session("s", agent="default")).call("Hi.")
    assert PRIVATE.encode() not in exported(session)


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ({"secret_env": "NO_SUCH_KEY"}, "the variable NO_SUCH_KEY is not set"),
        ({"secret_env": PRIVATE}, "the variable that secret_env names is not set"),
        ({"secret_file": PRIVATE}, "its secret_file cannot be read"),
        ({"secret_env": 7}, "write a credential as"),
        ({"secret_env": "A", "secret_file": "b"}, "write a credential as"),
    ],
)
def test_a_credential_that_cannot_be_read_stops_the_start(start, named, cause):
    with pytest.raises(StartupError, match=f"agents.default.extra_body: {cause}") as raised:
        start(extra_body={"wibble": named})
    assert PRIVATE not in str(raised.value)


def test_a_command_that_only_reads_the_config_needs_no_credential():
    assert load({"agents": {"a": {"extra_body": {"wibble": {"secret_env": "NO_SUCH_KEY"}}}}})
