"""An agent that does as it is told, and a store with something of everything in it."""

import contextlib
import sqlite3

import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.store.maintenance.verify import verify
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests import postgres
from tests.harness import PATIENCE, Client, ServerProcess, command

SECRET = "swordfish"
USAGE = (10, 3)
READY = {"", "sojourn.v1.SessionService", "accepting", "store"}
STORE_DOWN = {"accepting"}
PICTURE = {"media_type": "image/png", "data": b"\x89PNG\r\n\x1a\n a picture"}
CALLS = {
    "look": Call("look", {"query": SECRET}),
    "break": Call("look", {"query": f"break {SECRET}"}),
    "flood": Call("look", {"query": "flood"}),
    "pay": Call("pay", {}),
    "delegate": Call("helper", {"task": "look"}),
    "remember": Call("remember", {"text": "a fact"}),
}


def respond(request):
    """A message's first word picks a call. Whatever else comes gets a plain answer."""
    last = request.messages[-1]
    word = last.text.splitlines()[-1].partition(" ")[0] if last.role == "user" else ""
    if word == "fail":
        return Reply(status=401, error=f"no such key as {SECRET}")
    if word in CALLS:
        return Reply(calls=[CALLS[word]], usage=USAGE)
    return Reply(f"The answer is {SECRET}.", usage=USAGE)


def look(query: str) -> str:
    """Looks something up."""
    if query.startswith("break"):
        raise ValueError(query)
    return "water " * 10_000 if query == "flood" else f"found {query}"


def pay() -> str:
    """Pays."""
    return "paid"


AGENTS = {
    "agents": {
        "default": {"tools": ["look", "pay"], "subagents": ["helper"], "memory": "agent"},
        "helper": {"tools": ["look"]},
    },
    "tools": {"look": {"python": look}, "pay": {"python": pay, "review": "always"}},
    "workflows": {
        "job": {
            "participants": {"worker": {"agent": "helper"}},
            "steps": {"only": {"participant": "worker", "task": "Work."}},
        }
    },
}


@contextlib.asynccontextmanager
async def running(model, store, **config):
    """A client of a server on this store. The server itself is `client.server`."""
    async with (
        ScriptedServer(model, store=str(store), **AGENTS | config) as scripted,
        Client(scripted.address) as client,
    ):
        client.server = scripted.server
        yield client


async def approve(client, session_id="s"):
    (wait,) = (await client.session(session_id)).waits
    review = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE}
    await client.submit(command(review=review), session_id)
    return await settled(client, session_id)


async def settled(client, session_id="s"):
    return await client.until(lambda s: s.status == pb.SESSION_STATUS_FINISHED, session_id)


async def start_loop(client, session_id, **more_input):
    await client.CreateSession(session_id=session_id)
    spec = {"input": {"text": "again", **more_input}, "every": {"seconds": 3600}}
    await client.submit(
        command(start_loop={"spec": spec | {"limits": {"unlimited": True}}}), session_id
    )
    await client.until(lambda s: s.loops[0].iterations, session_id)


async def populate(client):
    await client.RunTurn(
        session_id="s",
        command_id="first",
        agent={},
        metadata={"owner": "ada"},
        input={"text": "hello", "attachments": [PICTURE]},
    )
    for text in ("flood", "remember", "delegate", "fail", "look"):
        await client.run(text)
    await client.submit(command(anchor={"label": "here"}))
    await client.ForkSession(session_id="s", new_session_id="fork")
    await client.run("more", "fork", command_id="second")
    pieces = [piece.data async for piece in client.ExportSession(session_id="fork")]
    await client.stub.ImportSession(
        iter([pb.ImportSessionRequest(session_id="imported", data=b"".join(pieces))])
    )
    await client.run("pay", "waiting")
    await start_loop(client, "looping", attachments=[PICTURE])
    await client.StartWorkflow(name="job", session_id="flow", input_json="{}")
    await settled(client, "flow")
    await client.run("hello", "deleted")
    await client.DeleteSession(session_id="deleted")


async def ids(client):
    return {session.id for session in (await client.ListSessions()).sessions}


async def contents(client):
    """All that a client can read of a populated store."""
    journals = {name: await client.events(name) for name in await ids(client)}
    blob_id = journals["s"][1].turn_queued.input.attachments[0].blob_id
    blob = [piece.data async for piece in client.ReadBlob(session_id="fork", blob_id=blob_id)]
    labelled = await client.ListSessions(metadata={"owner": "ada"})
    return journals, blob, {s.id for s in labelled.sessions}, await client.ListMemories()


def no_bar(label, size):
    return contextlib.nullcontext(lambda count: None)


async def flaws(store, *, rebuild=False):
    found = []
    config = load({}, store=str(store))
    await verify(config, no_bar, lambda flaw, _: found.append(flaw), rebuild=rebuild)
    return found


def store_at(path):
    """The SQLite file, or the PostgreSQL store that stands in for it."""
    stand_ins = ServerProcess.stand_ins
    return stand_ins.settings(path)["store"] if stand_ins else str(path)


def query(path, statement):
    """Runs one statement on whichever store the test has, and gives its rows."""
    if ServerProcess.stand_ins:
        return postgres.sql(store_at(path), statement)
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def rows(path, *tables):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return {table: set(db.execute(f"SELECT * FROM {table}")) for table in tables}


async def scrape(client):
    """Each sample by its name without "sojourn_", then its labels' values."""
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        page = await http.get(f"http://{client.server.metrics_address}/metrics")
    return {
        " ".join([sample.name.removeprefix("sojourn_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(page.text)
        for sample in family.samples
    }


async def health(client):
    """The names that are SERVING."""
    stub, serving = health_pb2_grpc.HealthStub(client.channel), set()
    for name in READY:
        answer = await stub.Check(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE)
        if answer.status == answer.SERVING:
            serving.add(name)
    return serving


class Feed:
    def __init__(self, client, cursor=""):
        self.cursor = cursor
        self._call = client.WatchSessions(cursor=cursor)

    async def take(self, count):
        """Whole responses, until they have given at least so many sessions."""
        sessions = []
        while len(sessions) < count:
            response = await self._call.read()
            sessions += response.sessions
            self.cursor = response.cursor
        return sessions

    async def statuses(self, count):
        return [(session.id, session.status) for session in await self.take(count)]
