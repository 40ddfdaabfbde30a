"""Every request that the model received equals the one that is rebuilt after many changes."""

import contextlib
import io
import os
import random
from collections import Counter

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.models.evidence import PROBE
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.change.support import APIS, PNG, rebuilt

SEEDS = range(int(os.environ.get("REQUEST_SEEDS", "2")))
WORDS = ["parcel", "Grüße", "注文", 'a "quote"', "back\\slash", "line\nbreak", "🙂", "a\u2028b"]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}


def look(times: int = 1) -> str:
    """Looks."""
    return "seen " * times


def look_closer(times: int = 1, depth: int = 0) -> str:
    """Looks more closely."""
    return look(times)


def pay(amount: float = 0) -> str:
    """Pays."""
    return "paid"


def account(context) -> str | None:
    return f"This is turn {context.turn}." if context.turn % 3 else None


class Story:
    def __init__(self, seed, api, folder):
        self.random, self.api, self.folder = random.Random(f"{seed} {api}"), api, folder
        self.stack, self.model = contextlib.ExitStack(), ScriptedModel(self.answer)
        self.sessions = ["s"]

    def words(self):
        return " ".join(self.random.choices(WORDS, k=self.random.randint(1, 6)))

    def answer(self, request):
        chance = self.random.random()
        if request.model == "retired":
            return Reply(status=404, error="The model `retired` does not exist")
        if request.text.endswith(PROBE):
            return "OK"
        if request.output_schema and request.model == "plain":
            return Reply(status=400, error="This model takes no response_format schema")
        if request.instructions.startswith("You keep the notes"):
            return f"Notes: {self.words()}"
        offered = [name for name in ("look", "pay") if name in request.tools]
        reasoning = self.random.choice(["", self.words()])
        if offered and chance < 0.4:
            name, times = self.random.choice(offered), self.random.choice([1, 3, 30_000])
            call = Call(name, {"times": times} if name == "look" else {"amount": 1.5})
            return Reply(reasoning=reasoning, calls=[call])
        may_pause = request.api == "anthropic" and request.hosted_tools
        if may_pause and chance > 0.7 and "schema" not in request.instructions:
            return Reply("Searching.", cites="https://example.com", finish="paused")
        return Reply('{"a": "b"}', reasoning=reasoning)

    def settings(self):
        pick = self.random.choice
        agent = {
            "model": pick(["scripted:model", "scripted:plain", "scripted:retired", "other:claude"]),
            "fallback_models": [pick(["scripted:spare", "other:spare"])],
            "providers": ["scripted", "other"],
            "instructions": pick(["", self.words(), "Long. " * 12_000]),
            "tools": self.random.sample(["look", "pay"], self.random.randint(0, 2)),
            "extra_body": pick([{}, {"seed": 1, "metadata": {"b": 0.1, "user_id": self.words()}}]),
            "cache_ttl": pick(["", "1h"]),
            "context": pick([[], [account]]),
            "record_context": True,
            "context_window": pick([8000, 200_000, 200_000]),
            **pick([{}, {"temperature": 0.3}, {"reasoning_effort": "low"}]),
        }
        provider = {
            "max_tokens_field": pick(["max_tokens", "max_completion_tokens"]),
            "stream_options": pick([True, False]),
            "schema_with_tools": pick([True, False]),
            "extra_body": pick([{}, {"user": self.words()}]),
        }
        if len(agent["instructions"]) > 1000:
            del agent["context_window"]
        config = {
            "agents": {"default": agent},
            "tools": {
                "look": {"python": pick([look, look_closer])},
                "pay": {"python": pay},
            },
        }
        if self.api == "anthropic":
            provider["extra_body"] |= pick([{}, {"tools": [SEARCH]}])
        scripted = self.model.provider(self.api) | provider
        return config, {"scripted": scripted, "other": self.model.provider(pick(APIS))}

    def restart(self, _=None):
        config, providers = self.settings()
        self.stack.close()
        store = str(self.folder / "sojourn.db")
        server = ScriptedServer(self.model, config, api=self.api, store=store, providers=providers)
        self.server = self.stack.enter_context(server).server
        self.client = self.stack.enter_context(sojourn.Client(server.address))

    def reload(self, _=None):
        config, providers = self.settings()
        self.server.reload_blocking(config, providers=providers)

    def reload_in_a_turn(self, session):
        """A retry follows under the old config, or the turn's next call under the new."""
        ending = self.random.choice([{"garbage": True}, {"calls": [Call("look")]}])
        self.model.add(Reply(["Once ", gate := Gate()], **ending))
        turn = session.cast(self.words(), model="scripted:model")
        gate.reached.wait()
        self.reload()
        gate.open()
        session.wait(turn)

    def say(self, session):
        files = [
            pb.Attachment(media_type="image/png", data=PNG),
            pb.Attachment(media_type="text/plain", name="a.txt", data=self.words().encode()),
        ]
        options = self.random.choice(
            [{}, {"attachments": files}, {"output": SCHEMA}, {"extra_instructions": "Be."}]
        )
        session.call(self.words() * self.random.choice([1, 1, 200]), **options)

    def cancel(self, session):
        self.model.add(Reply(["Once ", gate := Gate()]))
        turn = session.cast(self.words(), model="scripted:model")
        gate.reached.wait()
        session.cancel(turn)

    def fork(self, session):
        self.sessions.append(session.fork().id)

    def compact(self, session):
        self.say(session)
        self.random.choice([session.compact, lambda: session.reset(summarize=True)])()

    def rewind(self, session):
        self.say(session)
        self.random.choice([session.rewind, session.regenerate])()

    def tell(self):
        self.restart()
        self.client.session("s", agent="default").call("Hello.")
        moves = [self.say] * 5 + [self.cancel, self.fork, self.compact, self.rewind]
        moves = (moves + [self.restart] + [self.reload, self.reload_in_a_turn] * 2) * 2
        for move in self.random.sample(moves, len(moves)):
            move(self.client.session(self.random.choice(self.sessions)))
        self.restart()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_is_rebuilt_byte_for_byte(seed, api, tmp_path):
    story = Story(seed, api, tmp_path)
    with story.model, story.stack:
        story.tell()
        received = Counter(r.raw for r in story.model.requests if not r.text.endswith(PROBE))
        found, every = Counter(), []
        for session in map(story.client.session, story.sessions):
            every += (requests := rebuilt(session))
            assert all(each.exact and each.body in received for each in requests)
            copied = session.info().forked_from.seq
            found.update(each.body for each in requests if each.began_seq > copied)
        assert found == received
        assert {each.purpose for each in every} == {"reply", "summary"}

        session.export(file := io.BytesIO())
        with ScriptedServer() as elsewhere, sojourn.Client(elsewhere.address) as client:
            assert rebuilt(client.import_session(io.BytesIO(file.getvalue()))) == requests
