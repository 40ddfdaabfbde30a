"""A shell into which a test types what the manual prints."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

_DONE = "-- the status is "
_OURS = ("PYTEST_", "SOJOURN_")
_JOB_NOTICE = re.compile(r"bash: line \d+: +\d+ Killed")


class Terminal:
    """One bash, which keeps its variables and background jobs from one command to the next."""

    def __init__(self, folder, **env):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OURS)}
        self.status = None
        self._shell = subprocess.Popen(
            ["bash"],
            cwd=folder,
            env=inherited | {"PATH": path, "BROWSER": "true", "COLUMNS": "80"} | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def type(self, commands):
        self.status = None
        self._shell.stdin.write(f'{{\n{commands}\n}} < /dev/null; echo "{_DONE}$?"\n')
        self._shell.stdin.flush()

    def read(self, until):
        """Gives what is printed from now on, as soon as `until` accepts it."""
        printed = ""
        while not until(printed):
            line = self._shell.stdout.readline()
            assert line, f"The shell has ended after printing: {printed}"
            print(line, end="")  # pytest shows this if the test fails or times out.
            text, done, status = line.partition(_DONE)
            if done:
                self.status = int(status)
            if not _JOB_NOTICE.match(line):
                printed += text
        return printed

    def finish(self, lines=0):
        """Waits for the prompt, and for this many lines, which a background job may print later."""
        return self.read(lambda printed: self.status is not None and printed.count("\n") >= lines)

    def press_ctrl_c(self):
        """Interrupts the command that was started last."""
        commands = psutil.Process(self._shell.pid).children()
        max(commands, key=psutil.Process.create_time).send_signal(signal.SIGINT)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.__exit__(*error)
