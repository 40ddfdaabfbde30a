import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "answer", "said"),
    [
        ([], "y\n", "Refunded 240 euros of order 7."),
        ([], "", "Offer a replacement instead."),
        (["--model", "demo:echo"], "", "Order 7 arrived broken."),
    ],
    ids=["approved", "denied", "another-model"],
)
def test_the_refund_waits_for_an_answer(pytestconfig, tmp_path, options, answer, said):
    command = [sys.executable, pytestconfig.rootpath / "examples/support/main.py", *options]
    output = subprocess.check_output(command, input=answer, cwd=tmp_path, text=True)
    assert ('Approve refund {"order": 7, "amount": 240}?' in output) == (not options)
    assert said in output and not list(tmp_path.iterdir())
