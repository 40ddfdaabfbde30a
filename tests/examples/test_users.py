import re
import subprocess
import sys

from tests.manual.pages import ROOT, blocks

EXAMPLE = ROOT / "examples/users"


def test_users_are_kept_apart_billed_and_erased(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLE / "main.py"], cwd=tmp_path, text=True)
    assert re.sub(r"\$0\.0*[1-9]\d*", "COST", output).splitlines() == [
        "user-1 has ordered a kettle.",
        "user-2 has ordered a tent and a lamp.",
        "The latest turn is completed.",
        "user-2 sees 'My orders'.",
        "Another user's conversation is not found.",
        "user-1: 4 calls, COST",
        "user-2: 4 calls, COST",
        "Sessions of user-1 erased: 1",
        "Erased users: 4 calls, COST",
        "user-2: 4 calls, COST",
    ]


def test_the_guide_quotes_the_example():
    source = "".join(path.read_text() for path in EXAMPLE.glob("*.*"))
    quoted = [*blocks("docs/many-users.md", "py"), *blocks("docs/many-users.md", "toml")]
    assert quoted and [code for code in quoted if code not in source] == []
