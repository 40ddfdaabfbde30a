"""`sojourn worker`, as a process beside a server."""

import contextlib
import signal
import subprocess
import sys

import pytest

from sojourn_server.testing import Call, Reply
from tests.cli.support import Reader, finish
from tests.harness import PATIENCE, ServerProcess

TOOLS = """
import asyncio, ctypes, functools, os, resource, sys, threading, time
from pathlib import Path
from sojourn import Context

def say(text):
    print(text, file=sys.stderr, flush=True)

def pool():
    say("pool opened")
    yield
    say("pool closed")

def broken():
    raise OSError("no database")

def pay(amount: int, context: Context, currency: str = "USD") -> str:
    say(f"paying {amount}")
    while amount == 1 and not Path("go").exists():
        time.sleep(0.01)
    return f"Paid {amount} {currency} in {context.session_id}."

pay_euros = functools.partial(pay, currency="EUR")

def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)

def leave():
    os._exit(7)

async def litter() -> str:
    threading.Thread(target=threading.Event().wait, daemon=False).start()
    asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)
    return "Littered."

async def block():
    say("blocking")
    threading.Event().wait()

LIMIT = 5
"""
SECTION = 'tools = ["shop"]\n[workers.shop]\nlease = 3\n'


@pytest.fixture
def cli(cli):
    (cli.folder / "till.py").write_text(TOOLS)
    (cli.folder / "faulty.py").write_text("import no_such_library")
    cli.configure(SECTION + '[workflows.sell.steps.pay]\nparticipant = "default"\ntask = "Pay."')
    return cli


@pytest.fixture
def server(cli):
    with ServerProcess(cli.folder, cli.config) as server:
        cli.env["SOJOURN_SERVER"] = server.address
        yield server


@contextlib.contextmanager
def working(cli, *args):
    with cli.start("worker", "shop", *args) as process:
        try:
            process.log = Reader(process.stderr.fileno())
            process.log.expect("serving shop as the worker")
            yield process
        finally:
            process.kill()


def results(model):
    return [result.text for result in model.requests[-1].results]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_running_call_finish_and_closes_the_hooks(cli, client, model, how):
    model.add(Call("pay_euros", {"amount": 1}), "Done.")
    with working(cli, "till:pay_euros", "--lifespan", "till:pool", "--slots", "1") as worker:
        assert b"pool opened" in worker.log.seen
        session = client.session("s", agent="default")
        session.cast("Pay.")
        worker.log.expect("paying 1")
        worker.send_signal(how)
        worker.log.expect("Letting the running calls finish")
        (cli.folder / "go").touch()
        worker.log.expect("pool closed")
        assert finish(worker)[0] == ""
    assert (session.wait().text, results(model)) == ("Done.", ["Paid 1 EUR in s."])


def test_a_second_signal_stops_it_even_where_a_tool_blocks_the_loop(cli, client, model):
    model.add(Call("block", {}), "Done.")
    with working(cli, "till:block") as worker:
        client.session().cast("Go.")
        worker.log.expect("blocking")
        worker.terminate()
        worker.log.expect("Another signal stops at once")
        worker.terminate()
        assert "Stopped." in finish(worker, status=128 + signal.SIGTERM)[1]


def test_threads_that_a_tool_left_do_not_keep_it_alive(cli, client, model):
    model.add(Call("litter", {}), "Done.")
    with working(cli, "till:litter") as worker:
        client.session().call("Go.")
        worker.terminate()
        assert "a tool has left work running" in finish(worker)[1]
    assert results(model) == ["Littered."]


@pytest.mark.parametrize(("tool", "status"), [("segfault", -signal.SIGSEGV), ("leave", 7)])
def test_a_tool_that_kills_its_process_harms_only_the_worker(cli, client, model, tool, status):
    model.add(Call(tool, {}), "That failed.", Call("pay", {"amount": 2}), "Done.")
    session = client.session("s", agent="default")
    with working(cli, f"till:{tool}", "till:pay") as worker:
        assert session.call("Go.").text == "That failed."
        assert worker.wait(PATIENCE) == status
        assert (b"in segfault" in worker.stderr.read()) is (tool == "segfault")
    assert results(model)[0].startswith("Outcome unknown")
    with working(cli, "till:pay"):
        assert session.call("Pay.").text == "Done."
    assert results(model) == ["Paid 2 USD in s."]


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        ("shop", 2, "Missing argument"),
        ("shop till", 2, "as module:name"),
        ("shop till.py:pay", 2, "as module:name"),
        ("shop till:pay --slots 0", 2, "--slots"),
        ("shop till:pya", 1, "has no attribute 'pya'"),
        ("shop faulty:pay", 1, "No module named 'no_such_library'"),
        ("shop till:LIMIT", 1, "not a function"),
        ("shop till:pay till:pay", 1, "two tools are named 'pay'"),
        ("shop till:pay --server localhost", 1, "must be HOST:PORT"),
    ],
)
def test_a_mistake_is_named_before_any_server_is_needed(cli, args, status, cause):
    cli.env["SOJOURN_SERVER"] = f"unix:{cli.folder}/none"
    assert cause in cli.refused("worker", *args.split(), status=status)


def test_a_refusal_or_a_failed_hook_ends_it_with_the_cause(cli, server):
    assert "no section of workers named 'shpo'" in cli.refused("worker", "shpo", "till:pay")
    with cli.start("worker", "shop", "till:pay", "--lifespan", "till:broken") as worker:
        _, err = worker.communicate(timeout=PATIENCE)
    assert worker.returncode == 1
    assert err.endswith(b"Error: the lifespan broken failed: OSError: no database\n")


def test_it_takes_a_token_as_other_commands_do(cli):
    cli.configure(SECTION + '[tokens.shop]\ntoken_env = "SHOP_TOKEN"\nscopes = ["work"]')
    token = "a-token-of-the-shop-0123456789"
    with ServerProcess(cli.folder, cli.config, {"SHOP_TOKEN": token}) as server:
        assert "token" in cli.refused("worker", "shop", "till:pay", "--server", server.address)
        cli.env["SOJOURN_TOKEN"] = token
        with working(cli, "till:pay", "--server", server.address) as worker:
            assert token.encode() not in worker.log.seen


def test_it_loads_nothing_of_the_server():
    script = "import sys, sojourn_server.cli.worker, sojourn; sojourn.Worker; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("sojourn_server.")}
    assert ours == {"cli", "exits", "text"}
    assert not {"httpx", "msgspec", "pydantic", "prompt_toolkit"} & set(loaded)


@pytest.mark.parametrize("command", ["run", "chat", "workflows run sell"])
def test_only_a_call_that_has_waited_a_while_says_so_and_only_once(cli, client, model, command):
    pay = Call("pay", {"amount": 2})
    model.add(pay, "Done.", Reply(calls=[pay, Call("pay", {"amount": 3})]), "Done at last.")
    with working(cli, "till:pay") as worker:
        assert "worker" not in cli(*command.split(), stdin=b"Pay.")[1]
        worker.terminate()
        finish(worker)
    with cli.start(*command.split()) as waiting:
        waiting.stdin.write(b"Pay twice.")
        waiting.stdin.close()
        waiting.stdin = None
        Reader(waiting.stderr.fileno()).expect("pay waits for a free worker of shop.\n")
        with working(cli, "till:pay"):
            out, err = finish(waiting)
    assert "Done at last." in out and "worker" not in err


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_private_server_does_not_wait_for_a_worker_that_cannot_find_it(cli, model, command):
    with ServerProcess(cli.folder, cli.config) as server:
        with working(cli, "till:pay", "--server", server.address) as worker:
            worker.terminate()
            finish(worker)
        server.stop()
    model.add(Call("pay", {"amount": 2}))
    assert "Workers need `sojourn serve`" in cli(command, stdin=b"Pay.", status=3)[1]


def test_a_missing_or_wrong_token_names_the_option(cli, monkeypatch):
    monkeypatch.setenv("W_TOKEN", "right")
    cli.configure(SECTION + '[tokens.w]\ntoken_env = "W_TOKEN"\nscopes = ["work"]')
    with ServerProcess(cli.folder, cli.config) as server:
        cli.env["SOJOURN_SERVER"] = server.address
        for command in (("worker", "shop", "till:pay"), ("sessions", "list")):
            for token, cause in (((), "needs a token"), (("--token", "wrong"), "was refused")):
                err = cli.refused(*command, *token)
                assert cause in err and "--token or SOJOURN_TOKEN" in err and "Bearer" not in err
