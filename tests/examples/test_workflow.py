import hashlib
import subprocess
import sys


def test_the_draft_is_revised_until_both_checks_pass(pytestconfig, tmp_path):
    example = pytestconfig.rootpath / "examples/workflow"
    output = subprocess.check_output([sys.executable, example / "main.py"], cwd=tmp_path, text=True)
    lines = [line.strip() for line in output.splitlines()]
    assert [line.removeprefix("check ") for line in lines if line.startswith("check")] == [
        "figures failed: The notes do not say 5.",
        "figures passed",
        'tone failed: Drop "amazing".',
        "figures passed",
        "tone passed",
        "tone passed",
    ]
    checksum = hashlib.sha256((example / "notes/2.4.md").read_bytes()).hexdigest()
    assert lines.count(f"cites 2.4.md sha256:{checksum}") == 3
    assert lines[-2] == "Faster exports in 2.4" and not list(tmp_path.iterdir())
