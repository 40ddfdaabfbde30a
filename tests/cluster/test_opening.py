"""Databases that cannot be used, and text that PostgreSQL cannot hold."""

import random
import socket

import pytest

from sojourn_server import Server
from sojourn_server.errors import StartupError
from sojourn_server.testing import Call
from tests import postgres
from tests.acting.support import outcomes
from tests.conversation.support import refused


async def complaint(url):
    with pytest.raises(StartupError) as raised:
        async with Server({}, store=url, listen="127.0.0.1:0"):
            pass
    return str(raised.value)


async def test_a_schema_with_other_tables_is_left_alone(store):
    postgres.sql(store, "CREATE TABLE orders (id INTEGER)")
    assert "is not a Sojourn database" in await complaint(store)
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
    assert postgres.sql(store, tables) == [("orders",)]


async def test_a_newer_format_is_refused(store):
    async with Server({}, store=store, listen="127.0.0.1:0"):
        postgres.sql(store, "UPDATE sojourn SET version = 999")
    assert "newer Sojourn" in await complaint(store)


async def test_a_missing_schema_or_database_is_named(store):
    assert "lacks the schema" in await complaint(store + "_absent")
    absent = store.partition("?")[0] + "_absent"
    assert '_absent" does not exist' in await complaint(absent)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://ann:hunter2@{address}/db", "{address}/db"),
        ("postgres://{address}/db?user=ann&password=hunter2", "{address}/db"),
        ("postgresql://ann:hunter2@{address}/db?sslmode=maybe", "not a valid"),
        ("postgresql://ann:hunter2@[{address}/db", "not a valid"),
        ("postgresql://ann:hunter2@hunter2@{address}/db", "percent-encode"),
        ("postgresql://{address}/hunter2@{address}/db", "percent-encode"),
        ("postgresql://ann:hunter2#@{address}/db", "{address}/db"),
        ("postgresql://ann:hunter2?@{address}/db", "{address}/db"),
        ("postgresql://ann:hunter2?a=b@{address}/db", "percent-encode"),
        ("postgresql+asyncpg://ann:hunter2@{address}/db", "postgresql:// URL"),
    ],
)
async def test_an_unreachable_or_malformed_url_is_named_without_its_password(url, cause, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        message = await complaint(url.format(address=address))
    assert cause.format(address=address) in message
    assert "hunter2" not in message + caplog.text


async def test_a_nul_in_a_name_is_the_callers_fault(serve, store):
    client, _ = await serve(store=store)
    for call in (
        client.ListMemories(scope="a\0"),
        client.DeleteMemories(scope="a\0"),
        client.DeleteMemories(id="a\0"),
        client.GetSession(session_id="a\0"),
        client.ListSessions(metadata={"a": "\0"}),
    ):
        assert (await refused(call))[0] == "INVALID_ARGUMENT"
    await client.run("hi")
    assert (await refused(client.ReadBlob(session_id="s", blob_id="\0").read()))[0] != "UNAVAILABLE"


async def test_the_longest_label_can_scope_a_memory(serve, store):
    script = [Call("remember", {"text": "a fact"}), "Done."]
    client, _ = await serve(script, store=store, agents={"default": {"memory": "metadata.user"}})
    label = "".join(map(chr, random.Random(0).sample(range(0x20000, 0x2A000), 256)))
    await client.run("hi", metadata={"user": label})
    assert await outcomes(client) == ["SUCCEEDED"]
