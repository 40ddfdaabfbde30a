"""A real server process is killed under the client."""

import signal
import socket
import subprocess
import sys
import threading

import pytest

import sojourn
from sojourn_server.testing import Call, Gate, Reply
from tests.sdk.support import joined, until

CONFIG = """
shutdown_grace = 0

[providers.scripted]
base_url = "{url}"

[agents.default]
model = "scripted:model"
tools = ["charge"]

[tools.charge]
python = "shop:charge"
on_crash = "reconcile"

[workflows.w]
steps.a = {{participant = "default", task = "Write."}}
"""

SHOP = '''
import os, pathlib, signal

def charge() -> str:
    """Charges a card, and the first time takes the server down."""
    mark = pathlib.Path(__file__).with_name("charged")
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "charged again"
'''


class ServerProcess:
    def __init__(self, folder, address):
        self._folder = folder
        self.address = address

    def start(self):
        command = [sys.executable, "-m", "sojourn_server", "serve", "--listen", self.address]
        self.child = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.PIPE, text=True)
        self.address = self.child.stdout.readline().split()[-1]

    def stop(self, how=signal.SIGKILL):
        self.child.send_signal(how)
        self.child.communicate()

    def restart(self, how=signal.SIGKILL):
        self.stop(how)
        self.start()


@pytest.fixture
def process(tmp_path, model):
    (tmp_path / "sojourn.toml").write_text(CONFIG.format(url=model.url))
    (tmp_path / "shop.py").write_text(SHOP)
    # While this test holds the port, no other test is given it between two starts.
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        process = ServerProcess(tmp_path, f"127.0.0.1:{held.getsockname()[1]}")
        process.start()
        yield process
        if process.child.returncode is None:
            process.stop()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_is_invisible(connect, process, model, threads, how):
    model.add(Reply(["Once ", Gate()]), "Once upon a time.")
    session = connect(process.address).session()
    watched = session.events(follow=True)
    seen = [next(watched)]
    stream = session.stream("story")
    chunks = [next(stream)]
    rest = threads.submit(list, stream)
    queued = threads.submit(session.call, "queued")
    until(session.queue)
    process.stop(how)
    sent_to_nobody = threads.submit(session.call, "meanwhile")
    process.start()
    assert joined([*chunks, *rest.result()]) == stream.reply.text == "Once upon a time."
    assert queued.result().text == "You said: queued"
    assert sent_to_nobody.result().turn == 3
    history = list(session.events())
    assert seen + [next(watched) for _ in history[1:]] == history


def test_a_workflow_is_followed_across_a_restart(connect, process, model, threads):
    model.add(Reply(hold=(gate := Gate())), "Done.")
    client = connect(process.address)
    workflow, batches = client.start_workflow("w"), client.watch_sessions()
    jobs = [threads.submit(workflow.wait), threads.submit(list, workflow.follow())]
    news = threads.submit(next, batches)
    gate.reached.wait()
    process.restart()
    output, states = (job.result() for job in jobs)
    assert output == {"a": "Done."} and states[-1].HasField("result")
    assert news.result().sessions[0].last_result.text == "Done."
    batches.close()


def test_a_client_tool_outlives_a_restart_and_runs_once(connect, process, model, threads):
    runs, restarted = [], threading.Event()

    def slow():
        runs.append(1)
        return restarted.wait(60)

    model.add(Call("slow"), "Done.")
    call = threads.submit(connect(process.address).session(tools=[slow]).call, "go")
    until(lambda: runs)
    process.restart()
    restarted.set()
    assert (call.result().text, runs, model.requests[1].results[0].text) == ("Done.", [1], "true")


@pytest.mark.parametrize(
    ("settle", "result"),
    [
        (lambda session, wait: session.give_result(wait, "It went through."), "It went through."),
        (lambda session, wait: session.retry_tool(wait), "charged again"),
    ],
)
def test_a_call_in_doubt_is_reconciled(connect, process, model, threads, settle, result):
    model.add(Call("charge"), "Done.")
    session = connect(process.address).session()
    call = threads.submit(session.call, "pay")
    process.child.communicate()
    process.start()
    [wait] = call.result().waits
    assert wait.reconcile.call.name == "charge"
    settle(session, wait)
    assert (session.wait().text, model.requests[1].results[0].text) == ("Done.", result)


def test_a_server_that_stays_away_is_given_up_on(connect, process):
    session = connect(process.address, reconnect_timeout=0.2).session()
    session.call("hi")
    process.stop()
    for send in (session.call, session.cast):
        with pytest.raises(sojourn.UnavailableError, match=f"gave up on {process.address}"):
            send("anyone?")
