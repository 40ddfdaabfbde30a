"""Careless code quotes a turn's secret in every way, and no record of the server holds it."""

import base64
import json
import logging
import sys
import urllib.parse
from pathlib import Path

import pytest

from sojourn.text import spellings, without_values
from sojourn_server.testing import Call, ScriptedModel
from tests.acting import keyholders
from tests.acting.keyholders import MARKER, WORDS, mark
from tests.acting.support import approve, ended, give, results
from tests.harness import command
from tests.history.support import export
from tests.operations.support import running
from tests.operations.test_traces import TRACES, spans  # noqa: F401

SECRETS = {"token": MARKER}
NAMES = ["echo", "dump", "crash", "use", "pay"]
AGENT = {"tools": NAMES, "tool_guards": [keyholders.guard], "context": [keyholders.provide]}
TOOLS = {name: {"python": getattr(keyholders, name)} for name in NAMES}
MCP_SERVER = Path(__file__).parents[1] / "tools" / "sdk_server.py"
IN_BASE64 = base64.b64encode(f"user:{MARKER}".encode()).decode()[8:24]


async def test_no_record_holds_a_secret_that_code_has_quoted(spans, tmp_path, caplog):  # noqa: F811
    caplog.set_level(logging.DEBUG)
    agents = {"default": AGENT | {"subagents": ["helper"]}, "helper": AGENT}
    tools = TOOLS | {"echo": TOOLS["echo"] | {"review": "always"}}
    flow = {"steps": {"only": {"participant": "helper", "task": "Greet."}}}
    config = {"agents": agents, "tools": tools, "workflows": {"flow": flow}, "telemetry": TRACES}
    found = {}
    with ScriptedModel(keyholders.obedient) as model:
        async with running(model, tmp_path / "db", **config) as client:
            stream = await client.attach("s", agent={"client_tools": [{"name": "mine"}]})
            for text in (" ".join(NAMES), "helper " + " ".join(NAMES)):
                (review,) = (await client.run(text, secrets=SECRETS)).session.waits
                (approval := approve(review)).secrets.update(SECRETS)
                await stream.submit(approval)
                said = (await ended(client)).text
                assert said.count("[secret]") == 4 + 1 + 4 + 4, said
            for text in ("mine", "helper mine"):
                (wait,) = (await client.run(text, secrets=SECRETS)).session.waits
                await client.submit(command(claim_tool={"wait_id": wait.id}))
                await client.submit(give(wait, f"Sent {MARKER}."))
                assert (await ended(client)).text == "Sent [secret]."
            await client.StartWorkflow(name="flow", session_id="w", secrets=SECRETS)
            await client.until(lambda s: s.HasField("last_result"), "w")
            for session in (await client.ListSessions()).sessions:
                found[f"the events of {session.id}"] = str(await client.events(session.id))
            found["the export"] = await export(client)
            found["the stream"] = str(stream.updates)
            found |= {f"{path.name}, open": path.read_bytes() for path in tmp_path.glob("db*")}
        found["the requests"] = str([request.body for request in model.requests])
    found |= {path.name: path.read_bytes() for path in tmp_path.glob("db*")}
    found |= {"the log": caplog.text, "the traces": str(spans)}

    assert f"Provided {mark(**SECRETS)} [secret]" in found["the requests"]
    assert "ValueError: [secret]" in caplog.text and "execute_tool echo" in found["the traces"]
    assert b"[secret]" in found["db"] and b"[secret]" in found["the export"]
    for place, record in found.items():
        data = record if isinstance(record, bytes) else record.encode()
        for word in (*WORDS, IN_BASE64):
            assert word.encode() not in data and word.encode("utf-16-le") not in data, place


async def test_an_mcp_server_is_given_none_and_what_it_quotes_is_hidden(serve):
    desk = {"command": [sys.executable, str(MCP_SERVER)], "review": "never"}
    script = [Call("desk_echo", {"text": "a-token-it-knows"}), Call("desk_about", {}), "Done."]
    client, _ = await serve(script, mcp={"desk": desk}, agents={"default": {"tools": ["desk"]}})
    await client.run("Go.", secrets={"token": "a-token-it-knows"})
    echoed, about = await results(client)
    assert "[secret]" in echoed.content and "a-token" not in echoed.content
    assert "idempotencyKey" in about.content and "[secret]" not in about.content


@pytest.mark.parametrize(
    "write",
    [
        str,
        repr,
        ascii,
        lambda value: repr(value.encode()),
        lambda value: repr(f'"Bearer {value}"'.encode()),
        lambda value: repr(KeyError(repr(value.encode()))),
        json.dumps,
        lambda value: json.dumps(value, ensure_ascii=False),
        lambda value: json.dumps(json.dumps(value)),
        urllib.parse.quote,
        lambda value: urllib.parse.urlencode({"key": value}),
    ],
)
def test_an_escaped_secret_is_hidden(write):
    hidden = without_values(write(MARKER), spellings([MARKER]))
    assert "[secret]" in hidden and not any(word in hidden for word in WORDS)


@pytest.mark.parametrize("before", ["", "a", "ab", "abc"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_a_secret_is_hidden_at_any_offset_in_base64(before, encode):
    written = encode(f"{before}{MARKER}!".encode()).decode()
    left = without_values(written, spellings([MARKER])).replace("[secret]", "")
    assert len(left) <= 10 < len(written)


def test_a_short_secret_is_hidden_as_a_word_and_a_token_without_its_scheme():
    secrets = spellings(["1234", "Bearer abcdefgh12345678ijk\n"])
    text = "PIN 1234, order 912345, bad token abcdefgh12345678ijk."
    assert without_values(text, secrets) == "PIN [secret], order 912345, bad token [secret]."
