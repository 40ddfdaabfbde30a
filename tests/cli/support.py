"""Runs the real command in a folder, by pipes or on a pseudo-terminal."""

import json
import os
import re
import select
import subprocess
import sys
import termios
import time

from tests.harness import PATIENCE, model_config

SHOP = '''
import os
from pathlib import Path
from sojourn_server import Review

def ask(text):
    return Review("Is it fair?")

def refund(amount: int) -> str:
    """Refunds an order."""
    print("a tool's own chatter")
    with Path(__file__).with_name("refunds").open("a") as ledger:
        print(amount, file=ledger)
    if amount == 13:
        os._exit(9)
    return f"Refunded {amount}."
'''
REFUND = """
    tools = ["refund"]
    [tools.refund]
    python = "cli_shop:refund"
    review = "always"
    on_crash = "reconcile"
"""


class Cli:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("SOJOURN_")}
        (folder / "cli_shop.py").write_text(SHOP)
        self.configure()

    def configure(self, more=""):
        """`more` begins inside the default agent's section."""
        self.config = 'listen = "127.0.0.1:0"\nshutdown_grace = 0' + model_config(self.model) + more
        (self.folder / "sojourn.toml").write_text(self.config)

    def start(self, *args, **popen):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "sojourn_server", *args]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes | popen)

    def __call__(self, *args, stdin=b"", status=0):
        """Gives stdout and stderr."""
        return finish(self.start(*args), stdin, status)

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options)[0])

    def refused(self, *args, status=1, **options):
        out, err = self(*args, status=status, **options)
        assert out == ""
        return err

    @property
    def refunds(self):
        ledger = self.folder / "refunds"
        return ledger.read_text().split() if ledger.exists() else []


def finish(process, stdin=b"", status=0):
    try:
        out, err = (data.decode() for data in process.communicate(stdin, PATIENCE))
    finally:
        process.kill()
    assert process.returncode == status, err
    assert "Traceback" not in err, err
    return out, err


class Reader:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self.seen = b""
        self._taken = 0

    def expect(self, text):
        """Reads until this text comes, after what was last expected."""
        deadline = time.monotonic() + PATIENCE
        pattern = re.compile(re.escape(text.encode()))
        while not (found := pattern.search(self.seen, self._taken)):
            left = max(deadline - time.monotonic(), 0)
            assert select.select([self._descriptor], [], [], left)[0], (text, self.seen)
            data = os.read(self._descriptor, 65536)
            assert data, (text, self.seen)
            self.seen += data
        self._taken = found.end()


class Terminal(Reader):
    """A command on a pseudo-terminal. Only finished lines are drawn in one piece."""

    def __init__(self, cli, *args, command=("chat",)):
        keyboard, device = os.openpty()
        super().__init__(keyboard)
        termios.tcsetwinsize(device, (40, 200))
        cli.env |= {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = cli.start(*command, *args, stdin=device, stdout=device, stderr=device)
        os.close(device)

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def quit(self):
        self.type("\x04")
        self.expect("Go on with: sojourn chat --session")
        assert self.process.wait(PATIENCE) == 0

    def __enter__(self):
        self.expect("\x1b[?2004h")  # Bracketed paste is on, so the keyboard is being read.
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._descriptor)
