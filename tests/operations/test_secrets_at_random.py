"""Random work with random secrets, keys and headers leaves none of them in any record.

SECRET_SEEDS=20 runs more seeds, and SECRET_SEED=17 begins at another.
"""

import base64
import logging
import os
import random
import string
from datetime import timedelta

import pytest

from sojourn_server.testing import Call, Reply, ScriptedModel
from tests.acting import keyholders
from tests.acting.support import approve, give
from tests.harness import command
from tests.history.support import export
from tests.operations.support import running
from tests.operations.test_traces import TRACES, spans  # noqa: F401
from tests.tools.support import RECORDING_SERVER, HttpServer

FIRST = int(os.environ.get("SECRET_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("SECRET_SEEDS", "1")))
PYTHON = ["echo", "dump", "crash", "use", "pay"]
QUOTES = ["text", "failure", "error", "link", "file"]
CALLS = {name: Call(name, {}) for name in (*PYTHON, "mine")} | {
    f"{server}:{how}": Call(f"{server}_quote", {"how": how})
    for server in ("crm", "mail")
    for how in QUOTES
}
MISHAPS = ["key:refused", "key:quoted", "key:raises", "header:refused", "header:raises"]


class World:
    """Makes the secrets, and plays the model, the clients and the functions that give them."""

    def __init__(self, seed, mcp):
        self.random, self.mcp = random.Random(seed), mcp
        self.words, self.headers, self.mishap = [], [], ""

    def secret(self, signs="/+=&<\"'%"):
        """Its two words stay as they are however it is escaped."""
        words = ["".join(self.random.choices(string.ascii_letters, k=12)) for _ in range(2)]
        self.words += words
        return "".join(self.random.sample(signs, 3)).join(words)

    def happens(self, mishap):
        if found := self.mishap == mishap:
            self.mishap = ""
        return found

    def key(self, context):
        if self.happens("key:raises"):
            raise ValueError(self.secret())
        return self.secret() + context.owner, timedelta(0)

    def own_headers(self, context):
        if not context.owner:
            return None
        if self.happens("header:raises"):
            raise ValueError(self.secret())
        self.headers.append(header := f"Bearer {self.secret()}")
        if self.happens("header:refused"):
            self.mcp.control(refused=[header])
        return {"Authorization": header}, timedelta(0)

    def respond(self, request):
        key = request.headers["authorization"]
        if self.happens("key:refused"):
            return Reply(status=401, error=f"Unknown: {key}")
        if self.happens("key:quoted"):
            return Reply(status=402, error=f"No credit for {key}")
        if request.messages[-1].role == "tool":
            return " | ".join(result.text for result in request.results)
        words = request.text.split()
        if "helper" in words and "helper" in request.tools:
            return Call("helper", {"task": request.text})
        calls = [CALLS[word] for word in words if word in CALLS]
        return Reply(calls=calls) if calls else "Hi."

    def config(self, model):
        def from_turn(context):
            return {"Authorization": f"Bearer {context.secrets['oauth']}"}

        tools = {name: {"python": getattr(keyholders, name)} for name in PYTHON}
        tools["echo"] |= {"review": "always", "secrets": ["token"]}
        agent = {"tools": [*PYTHON, "crm", "mail"], "model": "own:m"}
        agent |= {"tool_guards": [keyholders.guard], "context": [keyholders.provide]}
        section = {"url": self.mcp.url, "review": "never"}
        return {
            "providers": {"own": {"base_url": model.url, "api_key": self.key, "retry_delay": 0.01}},
            "agents": {"default": agent | {"subagents": ["helper"]}, "helper": agent},
            "tools": tools,
            "mcp": {
                "crm": section | {"headers": self.own_headers, "protocol": "legacy"},
                "mail": section | {"headers": from_turn, "secrets": ["oauth"]},
            },
            "telemetry": TRACES,
        }

    async def turn(self, client, session_id, word):
        """Runs a turn with this call or mishap and random others, and answers its waits."""
        self.mishap = word if word in MISHAPS else ""
        words = [word, "crm:text", *self.random.sample([*CALLS, "helper", "helper"], 3)]
        secrets = {"token": self.secret('/+"é& \\<'), "oauth": self.secret()}
        first = secrets if self.random.random() < 0.7 else {"token": secrets["token"]}
        await client.run(" ".join(dict.fromkeys(words)), session_id, secrets=first)
        while (session := await client.until(_needs_client, session_id)).waits:
            wait = session.waits[0]
            if wait.HasField("client_tool"):
                await client.submit(command(claim_tool={"wait_id": wait.id}), session_id)
                answer = give(wait, keyholders.spelled(secrets["token"]))
            elif wait.HasField("review"):
                answer = approve(wait)
            else:
                answer = command(give_secrets={"wait_id": wait.id}, secrets=secrets)
            await client.submit(answer, session_id)


def _needs_client(session):
    return any(not wait.HasField("outage") for wait in session.waits) or not session.active_turn


def spellings_of(word):
    """Written apart from the server's own list, so that it can find what that lacks."""
    yield from (word.encode(), word.encode("utf-16-le"))
    for offset in range(3):
        yield base64.b64encode(word[offset : offset + 9].encode())


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_record_holds_a_secret_a_key_or_a_header(seed, spans, tmp_path, caplog):  # noqa: F811
    caplog.set_level(logging.DEBUG)
    found = {}
    async with HttpServer(lambda port: [*RECORDING_SERVER, str(port)]) as mcp:
        world = World(seed, mcp)
        words = world.random.sample([*CALLS, *MISHAPS], len(CALLS) + len(MISHAPS))
        with ScriptedModel(world.respond) as model:
            # The second server goes on with the first one's sessions.
            for half in (words[::2], words[1::2]):
                async with running(model, tmp_path / "db", **world.config(model)) as client:
                    for word in half:
                        owner = world.random.choice(["ann", "bob", "cy"])
                        if owner not in {s.id for s in (await client.ListSessions()).sessions}:
                            agent = {"client_tools": [{"name": "mine"}]}
                            await client.CreateSession(session_id=owner, owner=owner, agent=agent)
                        await world.turn(client, owner, word)
                    await client.ForkSession(session_id=owner)
                    for session in (await client.ListSessions()).sessions:
                        found[f"the export of {session.id}"] = await export(client, session.id)
                    files = tmp_path.glob("db*")
                    found |= {f"{path.name} at {word}": path.read_bytes() for path in files}
            found["the requests"] = str([request.body for request in model.requests])
        carried = {each["header"] for each in mcp.control()["runs"]}
    found |= {path.name: path.read_bytes() for path in tmp_path.glob("db*")}
    found |= {"the log": caplog.text, "the traces": str(spans)}

    assert carried & {*world.headers} and carried - {*world.headers}
    assert "[secret]" in found["the requests"] and b"No credit for" in found["db"]
    assert "raised ValueError" in caplog.text and "execute_tool crm_quote" in found["the traces"]
    for place, record in found.items():
        data = record if isinstance(record, bytes) else record.encode()
        for spelling in (each for word in world.words for each in spellings_of(word)):
            at = data.find(spelling)
            assert at < 0, f"{place} holds {data[max(at - 200, 0) : at + 50]}"
