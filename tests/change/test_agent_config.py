"""An agent's revision, and instructions from a file."""

import contextlib

import msgspec
import pytest

from sojourn_server.config import Agent, load
from sojourn_server.core.session import spec
from sojourn_server.errors import StartupError


def test_every_key_that_reaches_a_spec_changes_the_revision():
    values = {str: "x:y", int: 7, float: 0.5, tuple: ("x",), type(None): 1, bool: True, dict: {}}
    usual, revisions = Agent(), set()
    for name in Agent.__struct_fields__:
        with contextlib.suppress(ValueError):
            value = {"output_schema": {"type": "string"}}.get(name)
            other = msgspec.structs.replace(
                usual, **{name: value or values[type(getattr(usual, name))]}
            )
            specs = [spec.configured_spec("a", agent) for agent in (usual, other)]
            revisions.add(other.revision)
            for each in specs:
                each.ClearField("revision")
            assert (specs[0] == specs[1]) == (usual.revision == other.revision), name
    assert len(revisions) > 15


def config_with(tmp_path, data, more=""):
    (tmp_path / "prompts").mkdir(exist_ok=True)
    if data is not None:
        (tmp_path / "prompts/a.md").write_bytes(data)
    (path := tmp_path / "sojourn.toml").write_text(
        f'[agents.default]\ninstructions_file = "prompts/a.md"\n{more}'
    )
    return load(path).agents["default"]


@pytest.mark.parametrize("data", [b"One.\nTwo.", b"\xef\xbb\xbf\r\nOne.\r\nTwo.\r\n\r\n"])
def test_instructions_come_from_a_file_beside_the_config(tmp_path, data):
    inline = load({"agents": {"default": {"instructions": "One.\nTwo."}}}).agents["default"]
    agent = config_with(tmp_path, data)
    assert (agent.instructions, agent.revision) == (inline.instructions, inline.revision)


@pytest.mark.parametrize(
    ("data", "more", "problem"),
    [
        (None, "", "agents.default.instructions_file: 'prompts/a.md': No such file"),
        (b" \n", "", "it is empty"),
        ("Hi".encode("utf-16"), "", "not UTF-8"),
        (b"x" * 300_000, "", "larger than 256 KiB"),
        (b"Hi", 'instructions = "Ho"', "either instructions or instructions_file"),
    ],
    ids=["missing", "empty", "wide", "large", "both"],
)
def test_a_bad_file_of_instructions_is_named(tmp_path, data, more, problem):
    with pytest.raises(StartupError, match=problem):
        config_with(tmp_path, data, more)
