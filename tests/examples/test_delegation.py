import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "answer", "said"),
    [
        ([], "y\n", "planner: Booked a night for 140 euros in Bergen."),
        ([], "", "planner: Not run: a reviewer denied it."),
        (["--model", "demo:echo"], "", "Book me the cheapest night"),
    ],
    ids=["approved", "denied", "another-model"],
)
def test_a_subagents_booking_waits_for_an_answer(pytestconfig, tmp_path, options, answer, said):
    command = [sys.executable, pytestconfig.rootpath / "examples/delegation/main.py", *options]
    output = subprocess.check_output(command, input=answer, cwd=tmp_path, encoding="utf-8")
    assert output.count("scout: ") == (0 if options else 3)
    assert said in output and not list(tmp_path.iterdir())
