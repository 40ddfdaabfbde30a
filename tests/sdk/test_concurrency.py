"""What is particular to one of the two clients."""

import asyncio
import signal
import subprocess
import sys

import pytest

import sojourn
from sojourn_server.testing import Call, Gate, Reply


async def test_cancelling_a_task_leaves_the_turn_running(server, model):
    gate = Gate()
    model.add(Reply(["Slow", gate, "ly"]))
    async with sojourn.AsyncClient(server.address) as client:
        session = client.session()
        call = asyncio.create_task(session.call("go"))
        await gate.reached
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        gate.open()
        assert (await session.wait()).text == "Slowly"


async def test_cancelling_a_turn_cancels_its_async_tool(server, model):
    started, stopped = asyncio.Event(), asyncio.Event()

    async def endless():
        started.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    model.add(Call("endless"))
    async with sojourn.AsyncClient(server.address) as client:
        session = client.session(tools=[endless])
        call = asyncio.create_task(session.call("go"))
        await started.wait()
        await session.cancel()
        assert (await call).status == "cancelled"
        await stopped.wait()


def test_an_async_client_keeps_to_one_loop(server):
    client = sojourn.AsyncClient(server.address)
    with asyncio.Runner() as first:
        first.run(client.session().call("hi"))
        with pytest.raises(RuntimeError, match="one event loop"):
            asyncio.run(client.session().call("hi"))
        first.run(client.close())


async def test_the_blocking_client_works_inside_a_running_loop(server):
    with sojourn.Client(server.address) as client:
        assert "".join(client.session().stream("hi")) == "You said: hi"


def test_ctrl_c_interrupts_a_blocking_call(server, model):
    gate = Gate()
    model.add(Reply(hold=gate))
    script = (
        "import signal, sojourn; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"sojourn.Client('{server.address}').session().call('hi')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as child:
        gate.reached.wait()
        child.send_signal(signal.SIGINT)
        assert child.communicate()[1].endswith(b"KeyboardInterrupt\n")
