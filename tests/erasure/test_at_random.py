"""Through any mix of summaries, rewinds, forks and redactions, the model knows what it should."""

import itertools
import os
import random
import re

import pytest

from sojourn_server.testing import Call
from tests.erasure.support import at_rest, exported, imported, running
from tests.harness import command

SEEDS = range(int(os.environ.get("REDACTION_SEEDS", 4)))
AGENTS = {"default": {"context_window": 3000, "tools": ["keep"]}, "helper": {}}
MOVES = {"say": 10, "compact": 2, "reset": 1, "rewind": 2, "redact": 3, "fork": 1, "restore": 1}


def facts_in(request):
    return set(re.findall(r"fact\d+x", request.raw.decode()))


def faithful(request):
    """Its summaries leave out no fact."""
    if not request.tools:
        return " ".join(["Notes:", *sorted(facts_in(request))])
    return (
        Call("keep", {"text": "a"})
        if "keep it" in request.text and not request.results
        else "Noted."
    )


class Chat:
    def __init__(self, client, chance):
        self.client, self.chance, self.id = client, chance, "s"
        self.said = {}  # by turn that stands: its fact, or None once that is redacted
        self.numbers = itertools.count()

    async def _do(self, **body):
        await self.client.submit(command(**body), self.id)
        await at_rest(self.client, self.id)

    async def say(self):
        fact = f"fact{next(self.numbers)}x"
        more = self.chance.choice(["", "keep it", "and so on " * 150])
        turn = (await self.client.run(f"{fact} {more}", self.id, agent={})).turn
        self.said[turn.number] = fact
        assert turn.result.text == "Noted."
        assert facts_in(self.client.model.requests[-1]) == set(filter(None, self.said.values()))

    async def compact(self):
        await self._do(compact={})

    async def reset(self):
        await self._do(reset={"summarize": True})

    async def rewind(self):
        first = self.chance.choice(list(self.said)[-4:])
        await self._do(rewind={"turn": first})
        self.said = {turn: fact for turn, fact in self.said.items() if turn < first}

    async def redact(self):
        turn = self.chance.choice(list(self.said))
        events = await self.client.events(self.id)
        seq = next(event.seq for event in events if event.turn == turn)
        await self.client.RedactMessage(session_id=self.id, seq=seq)
        self.said[turn] = None

    async def fork(self):
        original, self.id = self.id, f"s{next(self.numbers)}"
        await self.client.ForkSession(session_id=original, new_session_id=self.id)

    async def restore(self):
        data, self.id = await exported(self.client, self.id), f"s{next(self.numbers)}"
        await imported(self.client, data, self.id)


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_model_has_each_message_that_stands_and_no_other(tmp_path, seed):
    async with running(tmp_path, faithful, agents=AGENTS) as client:
        chat = Chat(client, chance := random.Random(seed))
        for move in chance.choices(list(MOVES), list(MOVES.values()), k=60):
            await getattr(chat, move if chat.said else "say")()
        await chat.restore()
        await chat.say()
        assert not any(request.refusal for request in client.model.requests)
