"""An agent that does as it is told, and a look at everything that the store holds."""

import contextlib
import json

from sojourn import v1 as pb
from sojourn_server import Review
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests import postgres
from tests.harness import Client, ServerProcess, command, kinds
from tests.operations.support import flaws, store_at

MARK = "hunter2xq"


def obedient(request):
    """ "call TOOL JSON" makes a call, "say TEXT" a reply, and a request with no tools a summary."""
    if not request.tools:
        return "They spoke of " + (MARK if MARK.encode() in request.raw else "the weather")
    if request.results:
        return "Done."
    word, _, rest = request.text.splitlines()[-1].partition(" ")
    if word == "call":
        name, _, arguments = rest.partition(" ")
        return Call(name, json.loads(arguments))
    if word == "think":
        seen = MARK if MARK.encode() in request.raw else "nothing"
        return Reply("Hm.", reasoning=f"I have seen {seen}.")
    return rest.replace("MARK", MARK) if word == "say" else "Noted."


def call(tool, **arguments):
    """The message for a call. The marker is spelled so that only the call's arguments hold it."""
    return f"call {tool} " + json.dumps(arguments).replace("hunter", "\\u0068unter")


def fetch(times: int = 1) -> str:
    """Gives a secret."""
    return f"It is {MARK}. " * times


def keep(text: str, copies: int = 1) -> str:
    """Takes a secret."""
    return "Kept."


def suspicious(text):
    return Review(f"Is {text} safe?") if MARK in text else None


CONFIG = {
    "agents": {
        "default": {
            "tools": ["fetch", "keep", "pay", "later", "ask_user"],
            "subagents": ["helper"],
            "memory": "metadata.user",
        },
        "helper": {"tools": ["pay", "ask_user"], "memory": "agent"},
        "guarded": {"tools": ["keep"], "input_guards": [suspicious], "output_guards": [suspicious]},
    },
    "tools": {
        "fetch": {"python": fetch},
        "keep": {"python": keep},
        "pay": {"python": keep, "review": "always"},
        "later": {"python": fetch, "background": True},
    },
    "workflows": {
        "job": {
            "participants": {"worker": {"agent": "helper"}},
            "steps": {"only": {"participant": "worker", "task": "Work."}},
        }
    },
}


@contextlib.asynccontextmanager
async def running(folder, script=obedient, **config):
    """A client of a server on the folder's store, which must verify afterwards."""
    store = str(folder / "sojourn.db")
    async with (
        ScriptedServer(script, store=store, **CONFIG | config) as server,
        Client(server.address) as client,
    ):
        client.model = server.model
        yield client
    assert await flaws(location(folder)) == []


def location(folder):
    return store_at(folder / "sojourn.db")


def stored(folder):
    """The raw files of SQLite, or every row of every table of PostgreSQL."""
    if ServerProcess.stand_ins:
        return tables(location(folder))
    return b"".join(path.read_bytes() for path in folder.glob("sojourn.db*"))


def tables(url):
    names = postgres.sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema")
    rows = (row for (name,) in names for row in postgres.sql(url, f"SELECT * FROM {name}"))
    return b" ".join(v if isinstance(v, bytes) else str(v).encode() for row in rows for v in row)


async def position(client, kind, session_id="s", *, which=0):
    found = [
        at for at, each in enumerate(kinds(await client.events(session_id)), 1) if each == kind
    ]
    return found[which]


async def redact(client, kind, session_id="s", *, which=0):
    seq = await position(client, kind, session_id, which=which)
    return (await client.RedactMessage(session_id=session_id, seq=seq)).redactions


async def answer(client, kind, session_id="s", **fields):
    (wait,) = (await client.until(lambda session: session.waits, session_id)).waits
    await client.submit(sent := command(**{kind: {"wait_id": wait.id, **fields}}), session_id)
    await at_rest(client, session_id)
    return sent


async def at_rest(client, session_id="s"):
    return await client.until(lambda s: s.status != pb.SESSION_STATUS_RUNNING, session_id)


async def exported(client, session_id="s"):
    return b"".join([piece.data async for piece in client.ExportSession(session_id=session_id)])


async def imported(client, data, session_id):
    await client.stub.ImportSession(
        iter([pb.ImportSessionRequest(session_id=session_id, data=data)])
    )


async def memories(client):
    return sorted(memory.text for memory in (await client.ListMemories()).memories)


async def check_gone(client, folder):
    """It is in no file, export, search or request, and the session and its copies still work."""
    assert MARK.encode() not in stored(folder)
    data = await exported(client)
    assert MARK.encode() not in data
    assert not (await client.SearchSession(session_id="s", query=MARK)).hits
    assert "s" not in [m.session.id for m in (await client.SearchSessions(query=MARK)).matches]
    await imported(client, data, "imported")
    await client.ForkSession(session_id="s", new_session_id="forked")
    for name in ("s", "imported", "forked"):
        assert (await client.run("say Fine.", name)).turn.result.text == "Fine."
        assert MARK.encode() not in client.model.requests[-1].raw
    assert not any(request.refusal for request in client.model.requests)
