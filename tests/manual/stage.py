"""Runs one block of the manual against a shop's server, which has what the blocks speak of."""

import ast
import asyncio
import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Call, ScriptedServer
from tests.harness import PATIENCE
from tests.manual.terminal import Terminal


@dataclass
class Scene:
    """What a block takes for granted, and what must hold afterwards.

    `before`, `during` and `after` are Python that shares its names with a Python block. They have
    `client`, `session`, `scripted` (the ScriptedServer) and `printed`.
    """

    before: str = ""
    after: str = ""
    # Each text of the block that stands for the reader's own, with an expression that replaces it.
    fill: dict = field(default_factory=dict)
    # With this, each line of a shell block runs until Ctrl-C, which comes when this has run.
    during: str = ""
    # A Python block that never returns is put after these lines, and run as a program.
    program: str = ""
    config: dict = field(default_factory=dict)


def refund(order: int = 7, amount: int = 240):
    return f"Refunded {amount}."


def with_token(context: sojourn.Context):
    return f"The token has {len(context.secrets['shop_token'])} letters."


def answer(request):
    """Calls the tool that a message such as `Use refund.` names, and repeats its result."""
    if (last := request.messages[-1]).role == "tool":
        return last.text
    if "Where is my order?" in last.text:
        return Call("look_up_order")
    if named := re.match(r"Use (\w+)\.", last.text):
        return Call(named[1], {"order": 7, "amount": 240} if named[1] == "refund" else {})
    return "Fine."


_DRAFT = {"steps": {"draft": {"participant": "default", "task": "Write."}}}
_TOOLS = ["refund", "look_up_order"]
SHOP = {
    "providers": {"eu": {"base_url": "http://127.0.0.1:1/v1"}},
    "agents": {
        "default": {"tools": _TOOLS},
        "support": {"model": "eu:model", "tools": _TOOLS, "handoffs": ["billing"]},
        "billing": {"model": "eu:model", "description": "Bills."},
        "helpdesk": {"model": "eu:model"},
    },
    "tools": {
        "refund": {"python": refund, "review": "always"},
        "look_up_order": {"python": with_token, "secrets": ["shop_token"]},
    },
    "workflows": {"announce": _DRAFT, "report": _DRAFT},
}
_IMPORTED = {"pb": pb} | {
    each.__name__: each for each in (sojourn, pytest, Path, ScriptedServer, SimpleNamespace)
}


def run_python(code, names):
    compiled = compile(code, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(compiled, names):
        asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def run_shell(code, scene, names):
    with Terminal(Path.cwd(), SOJOURN_SERVER=names["scripted"].address) as terminal:
        names["terminal"] = terminal
        if not scene.during:
            terminal.type(f"(set -eo pipefail\n{code})")
            printed = terminal.finish()
            assert terminal.status == 0, printed
            return printed
        for line in code.splitlines():
            terminal.type(line)
            run_python(scene.during, names)
            terminal.press_ctrl_c()
            printed = terminal.finish()
            assert terminal.status in (0, 130), printed
        return printed


def perform(block, scene, capsys):
    """Runs the block in the current folder."""
    assert block.language in ("sh", "python", "py"), "Run it in a test, or list it as a fragment."
    with contextlib.ExitStack() as stack:
        scripted = stack.enter_context(ScriptedServer(answer, SHOP | scene.config))
        client = stack.enter_context(sojourn.Client(scripted.address))
        session = client.session("chat-1", agent="default")
        names = {"stack": stack, "scripted": scripted, "client": client, "session": session}
        names |= _IMPORTED
        run_python(scene.before, names)
        code = block.code.replace("127.0.0.1:50051", scripted.address)
        for text, expression in scene.fill.items():
            assert text in code
            code = code.replace(text, eval(expression, names))
        if scene.program:
            Path("program.py").write_text(f"{scene.program}\n{code}")
            names["printed"] = run_shell("python program.py", scene, names)
        elif block.language == "sh":
            names["printed"] = run_shell(code, scene, names)
        else:
            run_python(code, names)
            names["printed"] = capsys.readouterr().out
        run_python(scene.after, names)
