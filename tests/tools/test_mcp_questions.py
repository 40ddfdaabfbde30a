"""A server's progress and questions reach the session whose call caused them, and no other."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import pytest

from sojourn import v1 as pb
from tests.harness import until
from tests.tools.support import DESK_SERVER, UNKNOWN, HttpServer, User, connected

ASKING_SERVER = [sys.executable, str(Path(__file__).with_name("asking_server.py"))]
every_way = pytest.mark.parametrize(
    ("transport", "protocol"),
    [("stdio", "modern"), ("stdio", "legacy"), ("http", "modern"), ("http", "legacy")],
)


@contextlib.asynccontextmanager
async def desk(transport, protocol, listed=("s", "ask_user"), **keys):
    async with contextlib.AsyncExitStack() as stack:
        where = {"command": DESK_SERVER}
        if transport == "http":
            server = HttpServer(lambda port: [*DESK_SERVER, str(port)])
            where = {"url": (await stack.enter_async_context(server)).url}
        box = await stack.enter_async_context(
            connected(listed, s=where | {"protocol": protocol, **keys})
        )
        yield box.tools


async def outcome(running):
    return json.loads((await running).content.rpartition("\n")[2])


@every_way
async def test_progress_and_each_kind_of_answer(transport, protocol, tmp_path):
    ann, bob, nobody = User("a"), User("b"), User("c", can_ask=False)
    async with desk(transport, protocol) as tools:
        gate = tmp_path / "gate"
        running = [ann.calls(tools["s_report"], name="A", gate=gate)]
        running.append(bob.calls(tools["s_report"], name="B", gate=gate))
        await until(lambda: len(ann.progress) == len(bob.progress) == 2)
        assert ann.progress == [("A 1", 1, 2), ("A 2", 2, 2)]
        assert bob.progress == [("B 1", 1, 2), ("B 2", 2, 2)]
        gate.touch()
        await asyncio.gather(*running)

        for answer, expected in [
            (['{"seats": 2}'], ["accept", {"seats": 2}]),
            (["", pb.WAIT_OUTCOME_DENIED], ["decline", None]),
            (["", pb.WAIT_OUTCOME_EXPIRED], ["cancel", None]),
            (['{"seats": {"no": "primitive"}}'], ["cancel", None]),
        ]:
            booking = ann.calls(tools["s_book"], question="How many?")
            question = await ann.questions.get()
            assert question.text == "How many?"
            assert json.loads(question.schema_json)["required"] == ["seats"]
            ann.answer(*answer)
            assert await outcome(booking) == expected

        unattended = nobody.calls(tools["s_book"], question="How many?")
        assert await outcome(unattended) == ["decline", None]
        assert "cannot ask. It was: How many?" in unattended.result().content
        assert nobody.questions.empty()

        booking = ann.calls(tools["s_book"], question="Still there?")
        await ann.questions.get()
        booking.cancel()
        await until(lambda: ann.withdrawn == 1)


@every_way
async def test_two_sessions_never_get_each_others_question(transport, protocol, tmp_path):
    users = {"a": User("a"), "b": User("b")}
    async with desk(transport, protocol) as tools:
        gate = tmp_path / "gate"
        running = {
            name: user.calls(tools["s_book"], question=name, began=tmp_path / name, gate=gate)
            for name, user in users.items()
        }
        holding = User("c").calls(tools["s_meet"], of=2)
        await until(lambda: all((tmp_path / name).exists() for name in users))
        gate.touch()
        for seats, (name, user) in enumerate(users.items()):
            if (transport, protocol) == ("stdio", "legacy"):  # Nothing says whose it is.
                assert await outcome(running[name]) == ["decline", None]
                assert "may have been for another call" in running[name].result().content
            else:
                assert (await user.questions.get()).text == name
                user.answer(json.dumps({"seats": seats}))
                assert await outcome(running[name]) == ["accept", {"seats": seats}]
            assert user.questions.empty()
        holding.cancel()


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_cancelled_calls_late_question_reaches_nobody(transport, tmp_path):
    ann, bob = User("a"), User("b")
    began, gate, log = (tmp_path / name for name in ("began", "gate", "log"))
    async with desk(transport, "legacy") as tools:
        booking = ann.calls(tools["s_book"], question="Ann's", began=began, gate=gate, log=log)
        await until(began.exists)
        booking.cancel()
        other = bob.calls(tools["s_report"], name="B", gate=tmp_path / "never")
        await until(lambda: bob.progress)
        gate.touch()
        assert await until(lambda: log.exists() and log.read_text()) in ("decline", "cancel")
        assert ann.questions.empty() and bob.questions.empty()
        other.cancel()


@pytest.mark.parametrize("protocol", ["modern", "legacy"])
async def test_the_timeout_stands_still_while_the_user_thinks(protocol, tmp_path):
    ann = User("a")
    async with desk("stdio", protocol, timeout=2) as tools:
        booking = ann.calls(tools["s_book"], question="How many?")
        await ann.questions.get()
        later = await ann.calls(tools["s_report"], name="A", gate=tmp_path / "never")
        assert later.outcome == UNKNOWN  # So a whole timeout has passed.
        ann.answer('{"seats": 1}')
        assert await outcome(booking) == ["accept", {"seats": 1}]

        ann.answer('{"seats": 1}')
        hung = await ann.calls(tools["s_book"], question="And now?", then_hang=True)
        assert "timed out after 2 s" in hung.content
        assert ann.questions.get_nowait().text == "And now?"


@pytest.mark.parametrize(
    ("protocol", "listed", "offered"),
    [
        ("modern", ("s", "ask_user"), {True: True, False: False}),
        ("legacy", ("s", "ask_user"), {True: True}),
        ("legacy", ("s",), {False: False}),
    ],
)
async def test_a_server_is_told_that_it_may_ask_only_where_it_may(protocol, listed, offered):
    async with desk("stdio", protocol, listed) as tools:
        for can_ask, expected in offered.items():
            assert await outcome(User("a", can_ask).calls(tools["s_capabilities"])) is expected


@pytest.mark.parametrize("mode", ["stdio", "sessions", "stateless", "json"])
async def test_by_default_a_server_can_ask_in_every_way_that_its_transport_allows(mode):
    async with contextlib.AsyncExitStack() as stack:
        where = {"command": ASKING_SERVER}
        if mode != "stdio":
            server = HttpServer(lambda port: [*ASKING_SERVER, mode, str(port)])
            where = {"url": (await stack.enter_async_context(server)).url}
        tools = (await stack.enter_async_context(connected(("s", "ask_user"), s=where))).tools
        ann, is_two_way = User("a"), mode in ("stdio", "sessions")
        for name in ("s_before", "s_during") if is_two_way else ("s_before",):
            booking = ann.calls(tools[name])
            assert (await ann.questions.get()).text == "How many?"
            ann.answer('{"seats": 2}')
            assert (await booking).content.startswith("2")
        if not is_two_way:
            result = await ann.calls(tools["s_during"])
            assert result.outcome == pb.TOOL_OUTCOME_FAILED
            assert "must keep sessions and stream its answers" in result.content


async def test_a_server_that_refuses_the_handshake_is_reached_without_it():
    where = {"command": DESK_SERVER, "env": {"NO_HANDSHAKE": "1"}}
    async with connected(("s", "ask_user"), s=where) as box:
        assert await outcome(User("a").calls(box.tools["s_capabilities"])) is True
