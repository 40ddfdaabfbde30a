"""Follows the tutorial, and the guides that carry on from it, as a reader would.

A block that begins with a file's name is saved. A `sh` block is typed, and must print the `text`
block that follows it, or nothing if there is none.
"""

import re
from itertools import pairwise
from urllib.request import ProxyHandler, build_opener

import pytest
import trustme

import sojourn
from sojourn_server.testing import Call, ScriptedModel
from tests.harness import lasting_port
from tests.manual.catalog import FRAGMENTS, entry_for
from tests.manual.pages import blocks_of
from tests.manual.terminal import Terminal

TUTORIAL = "docs/tutorial.md"
_VARYING = re.compile(
    r"\d{4}-\d\d-\d\d [\d:,]+|(127\.0\.0\.1|0\.0\.0\.0):\d+|waiting \w+,|passed in .*|"
    r"[\d,]+ (tokens|bytes)"
)


class Reader:
    def __init__(self, folder, terminal, model):
        self.folder, self.terminal, self.model = folder, terminal, model
        self.address = f"127.0.0.1:{lasting_port()}"

    def save(self, block):
        """Only the ports and the provider's address differ from what the page prints."""
        if not (name := re.match(r"# (\w+\.\w+)\n", block.code)):
            return False
        code = re.sub(r"[\d.]+:50051", self.address, block.code).replace(":9464", ":0")
        if block.language == "toml":
            if "listen" not in code:
                code = f'listen = "{self.address}"\n{code}'
            if "openai:" in code:
                url = self.model.provider("openai-responses")["base_url"]
                code += f'[providers.openai]\nbase_url = "{url}"\n'
        (self.folder / name[1]).write_text(code)
        return True

    def type(self, commands, shown):
        self.terminal.type(commands)
        if "Ctrl-C ends it." in shown:
            printed = self.terminal.read(lambda text: "Ctrl-C" in text or self.terminal.status)
            with build_opener(ProxyHandler({})).open(re.search(r"http\S+", printed)[0]) as page:
                assert b"Sojourn" in page.read()
            self.terminal.press_ctrl_c()
            self.terminal.finish()
        else:
            printed = self.terminal.finish(shown.count("\n"))
        printed = printed.replace(str(self.folder), "/srv/shop")
        assert _VARYING.sub("", printed) == _VARYING.sub("", shown), commands

    def follow(self, page, before_typing=lambda commands: None):
        for block, following in pairwise([*blocks_of(page), None]):
            if block.language == "text" or entry_for(block, FRAGMENTS) or self.save(block):
                continue
            assert block.language == "sh", block
            before_typing(block.code)
            has_output = following and following.language == "text"
            self.type(block.code, following.code if has_output else "")


@pytest.fixture
def reader(tmp_path):
    refund = Call("refund", {"order": "D-4", "amount": 25})
    with (
        ScriptedModel(lambda request: refund if "D-4" in request.text else "Yes.") as model,
        Terminal(tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") as terminal,
    ):
        yield Reader(tmp_path, terminal, model)


@pytest.fixture
def graduate(reader):
    """A reader who has the files that the tutorial leaves."""
    for block in blocks_of(TUTORIAL):
        reader.save(block)
    return reader


def test_the_tutorial(reader):
    reader.follow(TUTORIAL)
    assert reader.terminal.status == 0
    assert (reader.folder / "refunds.txt").read_text() == "A-7 40\nB-2 5000\n"
    assert "You answer for a shop." in reader.model.requests[-1].instructions


def test_the_guide_to_testing(graduate):
    graduate.follow("docs/testing.md")
    assert graduate.model.requests == []


def test_the_guide_to_production(graduate):
    folder, terminal, authority = graduate.folder, graduate.terminal, trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    graduate.type("export OPENAI_API_KEY=a-key-for-the-script", "")

    def serve_as_the_supervisor_would(commands):
        if "backup" in commands:
            graduate.type("sojourn serve 2> log &", "Sojourn is listening on 127.0.0.1:50051\n")

    graduate.follow("docs/production.md", serve_as_the_supervisor_would)
    assert terminal.status == 0
    token = (folder / "backend.token").read_text().strip()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    tls = sojourn.Tls(ca=folder / "ca.pem")
    with sojourn.Client(graduate.address, tls=tls, token=token) as backend:
        assert backend.session(agent="support").call("Are you there?").text == "Yes."
