"""A config with a fault changes nothing, and what needs a restart is said."""

import sys
import threading
import types

import pytest

from sojourn_server import reloader
from sojourn_server.config import Config
from sojourn_server.config.changes import FIXED_AT_START
from tests.harness import until
from tests.manual.pages import text_of
from tests.reload.support import said


def named(faults, *beginnings):
    """Whether there is one fault for each of these, and no other."""
    assert len(faults) == len(beginnings), faults
    return all(any(beginning in fault for fault in faults) for beginning in beginnings)


async def test_every_fault_is_named_and_nothing_of_the_config_is_taken(start):
    site = await start(agent={"instructions": "Old."})
    faults = await site.faults(
        max_streams=-1,
        colour="red",
        agent={"instructions": "New.", "temperture": 1, "top_p": 7, "tools": ["a", "b", "bad"]},
        agents={
            "other": {"model": "nowhere:model", "input_guards": ["no_such_module:guard"]},
            "dear": {"max_session_cost": 1, "output_schema": "{", "skills": ["no-such-folder"]},
        },
        tools={"bad": {"python": "no_such_module:tool", "review": "sometimes"}},
        mcp={"s": {"command": ["x"], "cwd": "no-such-folder"}},
        checks={"judge": {"judge": "nowhere:model", "criteria": "Fair."}},
        tokens={"lost": {"token_file": "no-such-file"}},
        tls=None,
    )
    assert named(
        faults,
        "at `max_streams`",
        "unknown key `colour`",
        "agents.default: unknown key `temperture`: did you mean `temperature`?",
        "at `top_p`",
        "no [tools.a]",
        "no [tools.b]",
        "agents.other: there is no provider 'nowhere'",
        "agents.other.input_guards: cannot import",
        "agents.dear: max_session_cost needs a price",
        "agents.dear.output_schema",
        "cannot read skills",
        "tools.bad: review must be",
        "tools.bad.python: cannot import",
        "mcp.s.cwd",
        "checks.judge: there is no model provider",
        "tokens.lost: its token_file cannot be read",
    ), faults
    assert await said(site.client) == "Told: Old."
    assert (await site.reload()).generation == 2


@pytest.mark.parametrize(
    ("config", "faults"),
    [
        (
            {"tools": {"a": {}}, "mcp": {"b": {}}, "agent": {"tools": ["a", "b"]}},
            ["tools.a: missing key `python`", "mcp.b: give either command or url"],
        ),
        ({"jwt": {"issuer": 5, "audience": "a", "jwks": "k", "isuer": 1}}, ["jwt.issuer", "isuer"]),
        ({"agents": {"a": 5}}, ["agents must hold named tables"]),
        ({}, ["would open the server to everyone"]),
    ],
)
async def test_no_fault_is_made_up_from_another(start, config, faults):
    site = await start(tokens={"a": {}})
    assert named(await site.faults(**config), *faults)
    assert await said(site.bearing("a"))


async def test_a_flood_of_faults_is_cut(start):
    faults = await (await start()).faults(agent={"tools": [f"t{n}" for n in range(150)]})
    assert len(faults) == 101 and faults[-1] == "and 50 more"


async def test_an_import_that_hangs_holds_up_no_turn_and_no_later_reload(start, monkeypatch):
    reached, let_go = threading.Event(), threading.Event()
    hanging = types.ModuleType("hanging")
    hanging.__getattr__ = lambda name: name == "tool" and (reached.set() or let_go.wait())
    monkeypatch.setitem(sys.modules, "hanging", hanging)
    site = await start()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(reloader, "LOAD_TIMEOUT", 0.2)
            faults = await site.faults(tools={"t": {"python": "hanging:tool"}})
        assert named(faults, "took over 0.2 s")
        await until(reached.is_set)
        assert await said(site.client) and (await site.reload()).generation == 2
    finally:
        let_go.set()


async def test_what_needs_a_restart_is_said_until_then_and_the_rest_is_taken(start):
    site = await start()
    wanted = {"listen": "127.0.0.1:1", "retention": "1d", "tls": {"certificate": "a", "key": "b"}}
    for text in ("New.", "Newer."):
        answer = await site.reload(agent={"instructions": text}, **wanted)
        # On PostgreSQL, the tests give each server an address to advertise.
        assert set(answer.needs_restart) - {"advertise"} == set(wanted)
        assert answer.changed == ["agents.default"]
        assert await said(site.client) == f"Told: {text}"
    assert site.server.config.retention is None


def test_the_manual_names_every_key_that_needs_a_restart():
    section = text_of("docs/configuration.md").partition("## What needs a restart")[2]
    section = section.partition("\n#")[0]
    listed = {k for k in Config.__struct_fields__ if f"`{k}`" in section or f"`[{k}]`" in section}
    assert listed == {*FIXED_AT_START, "tls"}


async def test_a_restart_is_asked_for_by_what_a_key_means(start, tmp_path):
    async def needs_restart(**keys):
        answer = await site.server.reload(site.config() | {"store": "sojourn.db"} | keys)
        assert not {"store", "retention"} & {*answer.changed}
        return set(answer.needs_restart) - {"advertise"}

    site = await start(retention="1d", folder=str(tmp_path))
    assert not await needs_restart(retention="24h", folder=str(tmp_path))
    assert await needs_restart(retention="1d", folder=str(tmp_path / "other")) == {"store"}
