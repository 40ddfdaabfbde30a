"""Every model request is one that a provider would take."""

import json

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Entry, Prompt
from sojourn_server.models.remote import DIALECTS
from sojourn_server.testing import Request, anthropic, openai_chat, openai_responses
from sojourn_server.testing.wire import check_request
from tests.simulation.models import shown

_RENDERED_SHARE = 0.1


class Requests:
    def __init__(self, session):
        self._chance = session.world.chance

    def started(self, work, state):
        if work.kind != "reply_started":
            return
        messages, owed = list(shown(work).values()), set()
        for message in messages:
            if isinstance(message, pb.ToolResult):
                assert message.call_id in owed, "a result answers no open call"
                owed.remove(message.call_id)
            else:
                assert not owed, "a call has no result"
                owed = {call.id for call in getattr(message, "tool_calls", ())}
        assert not owed, "a call has no result"
        if self._chance.random() < _RENDERED_SHARE:
            for wire in (anthropic, openai_chat, openai_responses):
                _check_rendered(wire, messages, work.effect.prompt.tools)


def _check_rendered(wire, messages, tools):
    provider, model = Provider(api=wire.API, base_url="http://127.0.0.1/v1"), "main:model"
    prompt = Prompt(pb.Profile(model=model), "Be brief.", list(map(Entry, messages)), tools)
    raw = bytes(DIALECTS[wire.API](provider, prompt, model, frozenset()).body())
    request = Request(wire.API, raw, {"anthropic-version": ""}, body=json.loads(raw))
    wire.read(request)
    check_request(request)
