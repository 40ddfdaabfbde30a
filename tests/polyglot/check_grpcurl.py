"""Runs docs/grpcurl.md: each `sh` block must print the `text` block that follows it."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness import PATIENCE, ServerProcess
from tests.manual.catalog import left_to_run
from tests.manual.test_blocks import needs_more_programs, run_in

PAGE = (Path(__file__).parents[2] / "docs/grpcurl.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def output_of(script, lines):
    """What a script prints. One that tails gets Ctrl-C once it has printed so many lines."""
    with subprocess.Popen(
        ["bash", "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        if "WatchSession" not in script:
            return shell.communicate(timeout=PATIENCE)[0]
        try:
            return "".join(shell.stdout.readline() for _ in range(lines))
        finally:
            os.killpg(shell.pid, signal.SIGINT)


def test_every_recipe_prints_what_the_page_shows(tmp_path):
    (config,), (guards,), (shorthand, *recipes) = blocks("toml"), blocks("python"), blocks("sh")
    (tmp_path / "guards.py").write_text(guards)
    with ServerProcess(tmp_path, config) as server:
        shorthand, replaced = re.subn(r"127\.0\.0\.1:50051", server.address, shorthand)
        assert replaced == 1
        for recipe, shown in zip(recipes, blocks("text"), strict=True):
            assert "127.0.0.1" not in recipe
            assert output_of(shorthand + recipe, shown.count("\n")) == shown, recipe


@pytest.mark.parametrize("block", list(filter(needs_more_programs, left_to_run())), ids=str)
def test_a_block_of_another_page_runs(block, tmp_path, capsys):
    run_in(tmp_path, block, capsys)
