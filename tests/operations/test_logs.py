"""The log of a real server process."""

import json
import logging
import re
import subprocess
import sys

from sojourn_server.telemetry.logs import Entry, JsonFormat, TextFormat
from tests.harness import Client, ServerProcess, model_config
from tests.operations.support import SECRET

ODD_ID = 'a "b"=c é'


async def log_of(folder, model, form):
    config = f'telemetry.log = "{form}"' + model_config(model)
    with ServerProcess(folder, config) as server:
        async with Client(server.address) as client:
            for text in (f"hello {SECRET}", "fail", "look"):  # the agent has no such tool
                await client.run(text, ODD_ID)
    assert SECRET not in server.log
    return server.log.splitlines()


async def test_json_lines_name_each_turns_end_and_each_failure_and_no_content(tmp_path, model):
    lines = [json.loads(line) for line in await log_of(tmp_path, model, "json")]

    fails, works = (line["message"] for line in lines if "session" not in line)
    assert "fails (" in fails and "works again" in works
    lines = [line for line in lines if "session" in line]
    assert {(line["tenant"], line["session"]) for line in lines} == {("default", ODD_ID)}
    assert [(line["level"], line["message"], line["turn"]) for line in lines] == [
        ("info", "turn_finished", 1),
        ("warning", "turn_finished", 2),
        ("warning", "tool_finished", 3),
        ("info", "turn_finished", 3),
    ]
    assert (lines[0]["status"], lines[0]["input_tokens"]) == ("completed", 10)
    assert (lines[1]["status"], lines[1]["reason"].isupper()) == ("failed", True)


async def test_text_lines_quote_what_could_pass_for_another_field(tmp_path, model):
    first, *_ = await log_of(tmp_path, model, "text")
    assert first.split(" ", 2)[2] == (
        r'INFO turn_finished tenant=default session="a \"b\"=c \u00e9" turn=1 seq=6 agent=default '
        "status=completed input_tokens=10 output_tokens=3"
    )


def test_no_text_can_forge_a_record():
    forged = "x\n2027-01-01 ERROR forged\u2028again\x1b[2J\x9b"
    entry = logging.makeLogRecord({"msg": Entry("turn_finished", {"session": forged})})
    plain = logging.makeLogRecord({"msg": forged, "exc_info": (OSError, OSError(forged), None)})

    for line in (TextFormat().format(entry), *map(JsonFormat().format, (entry, plain))):
        assert re.fullmatch("[ -~]+", line)
    assert all(line.startswith("    ") for line in TextFormat().format(plain).splitlines()[1:])
    assert forged in json.loads(JsonFormat().format(plain))["exception"]


def test_a_server_without_telemetry_loads_none_of_it(tmp_path):
    script = """if True:
        import sys
        import sojourn_server.cli.serve
        with sojourn_server.Server({}, listen="127.0.0.1:0"):
            print([name for name in ("prometheus_client", "opentelemetry") if name in sys.modules])
    """
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert loaded == "[]\n"
