"""The TypeScript and Go examples, as `make check-polyglot` builds them, against a real server."""

import asyncio
import contextlib
import socket
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.harness import PATIENCE, Client, ServerProcess, command, kinds, model_config

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAMS = {
    "typescript": ["node", EXAMPLES / "typescript/dist/main.js"],
    "go": [EXAMPLES / "go/sojourn-chat"],
}
AGENT = """
    context_window = 10_000_000
    tools = ["refund"]
    subagents = ["clerk"]
    [agents.clerk]
    description = "Pays refunds."
    model = "scripted:model"
    tools = ["refund"]
    [tools.refund]
    python = "shop:refund"
    review = "always"
"""
REFUND = Call("refund", {"order": 7, "amount": 240})
QUESTION = Call("ask_user", {"question": "Which order?"})


class Chat:
    """A running example, and the person at its terminal."""

    def __init__(self, process):
        self.process, self.shown = process, b""

    def type(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    async def sees(self, text):
        while text.encode() not in self.shown:
            more = await asyncio.wait_for(self.process.stdout.read(1 << 20), PATIENCE)
            assert more, self.shown
            self.shown += more

    async def leave(self, status=0):
        """Ends the input, and gives the lines shown after the one that names the session."""
        self.process.stdin.close()
        self.shown += await asyncio.wait_for(self.process.stdout.read(), PATIENCE)
        assert await self.process.wait() == status, self.shown
        return self.shown.decode().splitlines()[1:]


@pytest.fixture(params=PROGRAMS)
async def start(request):
    processes = []

    async def start(address, session_id="s"):
        program = *PROGRAMS[request.param], address, session_id
        process = await asyncio.create_subprocess_exec(
            *program, stdin=PIPE, stdout=PIPE, stderr=STDOUT
        )
        processes.append(process)
        return Chat(process)

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture
def model():
    with ScriptedModel([]) as model:
        yield model


@pytest.fixture
def server(tmp_path, model):
    env = {"PYTHONPATH": str(EXAMPLES / "support")}
    with ServerProcess(tmp_path, model_config(model) + AGENT, env) as server:
        yield server


@pytest.fixture
async def client(server):
    async with Client(server.address) as client:
        yield client


class Relay:
    """Stands before a server. While it is `muted`, what the server sends is lost."""

    def __init__(self, server):
        self.server, self.muted = server, False

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()

    async def _connect(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            back, forth = await asyncio.open_connection(*self.server.address.split(":"))
            await asyncio.gather(self._copy(reader, forth), self._copy(back, writer, mutable=True))

    async def _copy(self, reader, writer, mutable=False):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if not (mutable and self.muted):
                    writer.write(data)


async def test_one_turn_streams_takes_a_steer_a_tool_and_a_review_through_three_kills(
    start, server, model, client
):
    story, receipt = Gate(), Gate()
    model.add(Reply(["Once upon ", story]), QUESTION, REFUND)
    model.add(Reply(["I have paid ", receipt]), "The money is on its way.")
    chat = await start(server.address)

    chat.type("Tell me a story.")
    await chat.sees("Once upon ")
    chat.type("No, refund my order.")
    for prompt, answer in ("Which order?", "Number 7"), ("y/n", "y"):
        await chat.sees(prompt)
        server.kill()
        chat.type(answer)
        server.start()
    await receipt.reached
    await chat.sees("I have paid ")
    server.kill()
    server.start()

    assert await chat.leave() == [
        "Once upon ",
        "[Which order?]",
        '[approve refund {"order": 7, "amount": 240}? y/n]',
        "I have paid ",
        "[the reply starts over]",
        "The money is on its way.",
        "[turn 1 ended]",
    ]
    assert [message.text for message in model.requests[-1].messages if message.text] == [
        "Tell me a story.",
        "Once upon ",
        "No, refund my order.",
        "Number 7",
        "Refunded 240 euros of order 7.",
    ]
    assert kinds(await client.events()).count("tool_started") == 2


async def test_a_command_whose_ack_was_lost_applies_once(start, server, model, client):
    gate = Gate()
    model.add("Hello.", Reply(hold=gate), "Goodbye.")
    async with Relay(server) as relay:
        chat = await start(relay.address)
        chat.type("Hi.")
        await chat.sees("[turn 1 ended]")
        relay.muted = True
        chat.type("Bye.")
        await gate.reached
        server.kill()
        relay.muted = False
        server.start()
        assert await chat.leave() == ["Hello.", "[turn 1 ended]", "Goodbye.", "[turn 2 ended]"]
    journal = kinds(await client.events())
    assert (journal.count("turn_queued"), journal.count("turn_steered")) == (2, 0)


async def test_a_reply_that_ended_during_an_outage_is_shown_once(start, server, model, client):
    gate = Gate()
    model.add(Reply(["Once upon ", gate, "a time."]))
    async with Relay(server) as relay:
        chat = await start(relay.address)
        chat.type("Tell me a story.")
        await chat.sees("Once upon ")
        relay.muted = True
        gate.open()
        await client.until(lambda session: session.status == pb.SESSION_STATUS_FINISHED)
        server.stop()
        relay.muted = False
        server.start()
        assert await chat.leave() == ["Once upon a time.", "[turn 1 ended]"]


async def test_a_new_process_replays_whole_events_and_takes_up_only_open_waits(
    start, server, model, client
):
    long = "é" * 700_000 + " The end."
    model.add(QUESTION, Reply([long], calls=[REFUND]), "Then I will not.")
    first = await start(server.address)
    first.type("Refund my order.")
    await first.sees("Which order?")
    first.type("Number 7")
    await first.sees("y/n")
    first.process.kill()
    assert any(event.whole_blob_id for event in await client.events())

    second = await start(server.address)
    await second.sees("y/n")
    second.type("n")
    await second.sees("[turn 1 ended]")

    text, _, *rest = await second.leave()
    assert (text == long, rest) == (True, ["Then I will not.", "[turn 1 ended]"])
    assert "a reviewer denied it" in model.requests[-1].results[0].text


async def test_a_call_that_another_client_claimed_is_not_run_again(start, server, model, client):
    model.add(QUESTION, "Thanks.")
    first = await start(server.address)
    first.type("Ask me.")
    await first.sees("Which order?")

    second = await start(server.address)
    second.type("Never mind.")
    await (await client.attach("s", after_seq=0)).next("turn_steered")
    first.type("Number 7")

    assert await second.leave() == ["Thanks.", "[turn 1 ended]"]


async def test_a_review_answered_elsewhere_frees_the_terminal(start, server, model, client):
    model.add(REFUND, "Paid.", "\x1b[2JWelcome.")
    chat = await start(server.address)
    chat.type("Refund order 7.")
    await chat.sees("y/n")
    (wait,) = (await client.session()).waits
    await client.submit(command(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE}))
    await chat.sees("[turn 1 ended]")
    chat.type("Thanks.")
    assert (await chat.leave())[-2:] == ["[2JWelcome.", "[turn 2 ended]"]


async def test_a_fork_asks_nothing_about_the_waits_of_its_parents_child(
    start, server, model, client
):
    model.add(Call("clerk", {"task": "Refund order 7."}), REFUND, "Hello.")
    parent = await start(server.address)
    parent.type("Refund my order.")
    await parent.sees("y/n")
    await client.ForkSession(session_id="s", new_session_id="fork")

    fork = await start(server.address, "fork")
    await fork.sees("[turn 1 ended]")
    fork.type("Hi.")
    assert await fork.leave() == ["[turn 1 ended]", "Hello.", "[turn 2 ended]"]


async def test_a_refusal_ends_the_program_with_its_cause(start, server, client):
    await client.CreateSession(session_id="s")
    await client.DeleteSession(session_id="s")
    chat = await start(server.address)
    await chat.sees("was deleted")
    await chat.leave(status=1)


async def test_a_server_that_was_never_reached_is_an_error(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        chat = await start(f"127.0.0.1:{closed.getsockname()[1]}")
        chat.type("Hello?")
        assert "unavailable" in (await chat.leave(status=1))[0].lower()
