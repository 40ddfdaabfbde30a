"""Any history makes a request that the strict model accepts, in every dialect."""

import random

import pytest

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Entry, LastRequest, Prompt
from sojourn_server.core.context.standing import Instructions
from sojourn_server.models import Models
from sojourn_server.testing import Call, Reply
from tests.models.support import APIS, PNG, WEATHER, Recorder

TEXTS = ["", " \n", "Hello", "é😀\0\u2028", '"}]\\', "data: x\n\n"]
NAMES = ["weather", "gone", "", "files.read", "9 lives", "x" * 200, "天気"]
ARGUMENTS = ["{}", "", '{"a": 1', "[1]", "null", '{"n": 18446744073709551617}', '{"a": NaN}']
SCHEMAS = ["", "true", "{}", '{"oneOf": [{"type": "object"}]}', WEATHER.parameters_json]
FILES = [
    ("image/png", PNG),
    ("image/png", b""),
    ("image/svg+xml", b"<svg/>"),
    ("application/pdf", b"%PDF"),
    ("text/plain", b"\xff\0 "),
    ("", b"?"),
]
STATES = [b"", b"\xff", b"[]", b'{"api": "other", "slots": [{"kind": "reasoning"}]}']


class Session:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.entries = []
        self.calls = 0
        self.last_request = LastRequest()

    def some(self, options, most=2):
        return self.chance.sample(options, self.chance.randint(0, most))

    def files(self):
        return [pb.Attachment(media_type=kind, data=data) for kind, data in self.some(FILES)]

    def calls_asked(self):
        return [Call(name, self.chance.choice(ARGUMENTS)) for name in self.some(NAMES, 3)]

    def hear(self):
        self.entries.append(
            Entry(pb.Input(text=self.chance.choice(TEXTS), attachments=self.files()))
        )

    def record(self, reply):
        self.entries.append(Entry(reply))
        for call in self.chance.sample(list(reply.tool_calls), len(reply.tool_calls)):
            self.calls += 1
            call.id = f"call_{self.calls}_0"
            result = pb.ToolResult(call_id=call.id, attachments=self.files())
            result.content, result.outcome = self.chance.choice(TEXTS), self.chance.randint(1, 5)
            self.entries.append(Entry(result))

    def record_foreign(self):
        reply = pb.AssistantMessage(text=self.chance.choice(TEXTS), model="anthropic:a")
        reply.provider_state = self.chance.choice(STATES)
        for call in self.calls_asked():
            reply.tool_calls.add(name=call.name, arguments_json=call.arguments)
        self.record(reply)

    def compact(self):
        starts = [i for i, e in enumerate(self.entries) if type(e.message) is not pb.ToolResult]
        del self.entries[: self.chance.choice([*starts, len(self.entries)])]

    def reply(self):
        text, reasoning = self.chance.choices(TEXTS, k=2)
        finish = self.chance.choice(["stop", "stop", "length", "refused"])
        return Reply(text, reasoning=reasoning, calls=self.calls_asked(), finish=finish)

    def prompt(self, model):
        pick = self.chance.choice
        tools = [pb.ToolDefinition(name=n, parameters_json=pick(SCHEMAS)) for n in self.some(NAMES)]
        profile = pb.Profile(model=model, tool_choice=pick(["", "none", "required", *NAMES]))
        prompt = Prompt(profile, pick([*TEXTS, "\ud83d"]), self.entries, tools, pick(SCHEMAS))
        prompt.standing = Instructions(prompt.instructions[: pick([0, 1, 99])])
        prompt.last_request = self.last_request
        return prompt


@pytest.mark.parametrize("seed", range(8))
async def test_random_histories_are_accepted(model, seed):
    models = Models({api: Provider(**model.provider(api, retries=0)) for api in APIS})
    session = Session(seed)
    steps = [session.hear, session.record_foreign] * 3 + [session.compact]
    for _ in range(25):
        name = f"{session.chance.choice(APIS)}:{session.chance.choice('ab')}"
        for _ in range(3):
            for step in session.some(steps, 3):
                step()
            asked = session.prompt(name)
            cached = models.render(asked)
            asked.entries = [Entry(entry.message) for entry in session.entries]
            asked.standing = asked.last_request = None
            assert models.render(asked) == cached
            model.add(session.reply())
            session.record(await models.complete(asked, Recorder()))
            assert not model.faults
    await models.close()
