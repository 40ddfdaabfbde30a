"""A start and a check name every fault, as a reload does."""

import pytest

from sojourn_server import ConfigRefused, Server
from sojourn_server.cli import trials
from sojourn_server.config import load
from tests.reload.test_process import cli
from tests.reload.test_refusals import named

IN_CODE = {
    "lifespan": ["no_such_module:hook"],
    "tools": {name: {"python": f"no_such_module:{name}"} for name in "ab"},
    "agents": {"default": {"model": "demo:dear", "tools": ["a", "b"], "max_session_cost": 1}},
    "tokens": {name: {"token_file": "no-such-file"} for name in "ab"},
    "tls": {"certificate": "no-such-file", "key": "no-such-file"},
}
FAULTS = "lifespan: cannot", "tools.a", "tools.b", "needs a price", "tokens.a", "tokens.b", "tls."


@pytest.mark.parametrize("keys", [{}, {"colour": "red", "max_streams": -1}])
async def test_a_start_names_every_fault(tmp_path, keys):
    with pytest.raises(ConfigRefused) as refusal:
        await Server(IN_CODE | keys, store=tmp_path / "db", listen="127.0.0.1:0").start()
    assert named(refusal.value.faults, *FAULTS, *keys)


async def test_a_check_names_every_fault_in_what_the_config_names(tmp_path):
    results = trials.check(load(IN_CODE, store=tmp_path / "db"))
    failed = [
        result.detail
        async for result in results
        if not result.passed and "model" not in result.subject
    ]
    assert named([fault for detail in failed for fault in detail.split("; ")], *FAULTS)


@pytest.mark.parametrize("verb", ["check", "serve"])
async def test_a_command_gives_each_fault_a_line(tmp_path, verb):
    text = 'colour = 1\nfolder = "a"\n[tools.a]\npython = "no_such_module:a"\ntimeout = "soon"'
    (tmp_path / "sojourn.toml").write_text(text)
    done = await cli(tmp_path, verb=verb)
    lines = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1
    assert named(lines, "toml: unknown key `colour`", "`folder`", "`timeout`", "cannot import")


@pytest.mark.parametrize(
    "config", [{"mcp": {"m": {"command": "python m.py"}}}, {"mcp": {"m": {"url": ["a"]}}}]
)
def test_a_key_of_the_wrong_type_is_not_also_said_to_be_missing(config):
    with pytest.raises(ConfigRefused) as refusal:
        load(config)
    (fault,) = refusal.value.faults
    assert "Expected" in fault
