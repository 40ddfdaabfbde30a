"""What shows only in a process of its own: imports, exit, kill -9, and forks beside gRPC."""

import os
import subprocess
import sys
from pathlib import Path

from tests.harness import until
from tests.tools.support import RAW_SERVER, is_gone

ROOT = Path(__file__).parents[2]


def python(*args, **options):
    done = subprocess.run(
        [sys.executable, *args], cwd=ROOT, capture_output=True, text=True, timeout=100, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_heavy_libraries_are_imported_only_when_configured():
    script = """
import sys
from sojourn_server.config import load
from sojourn_server.tools import Skills, Toolbox
Toolbox(load({})), Skills([])
print({"mcp", "pydantic", "yaml"} & set(sys.modules))
"""
    assert python("-c", script) == "set()\n"


def test_a_hung_function_does_not_keep_the_process_alive():
    script = """
import asyncio, threading
from sojourn_server.tools import FunctionTimedOut, UserFunction
try:
    asyncio.run(UserFunction(threading.Event().wait, ".", "")(timeout=0.1))
except FunctionTimedOut as error:
    print(error)
"""
    assert python("-c", script) == "timed out after 0.1 s\n"


async def test_a_child_does_not_outlive_kill_9():
    script = f"""
import asyncio, psutil, uvloop
from tests.tools.support import connected
async def main():
    async with connected(a={{"command": {RAW_SERVER}}}, b={{"command": {RAW_SERVER}}}):
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        await asyncio.Event().wait()
uvloop.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as host:
        children = [int(pid) for pid in host.stdout.readline().split()]
        host.kill()
    assert len(children) == 2
    await until(lambda: all(map(is_gone, children)))


def test_children_start_beside_a_busy_grpc_server():
    environment = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    assert python("-m", "tests.tools.busy_host", "5", env=environment) == "20 children answered\n"
