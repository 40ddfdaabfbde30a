"""What the tests of past requests share."""

import io

import pytest

import sojourn
from tests.history.support import PNG as PNG

PRIVATE = "the-private-4711"
APIS = ["openai-chat", "openai-responses", "anthropic"]
BEGINNINGS = "reply_started", "compaction_started", "loop_plan_started", "check_started"


def positions(session, *kinds):
    return [event.seq for event in session.events() if event.WhichOneof("kind") in kinds]


def last_reply(session, **options):
    return session.model_request(positions(session, "assistant_message")[-1], **options)


def exported(session):
    session.export(file := io.BytesIO())
    return file.getvalue()


def refusal(call, *args, **options):
    with pytest.raises(sojourn.SojournError) as raised:
        call(*args, **options)
    return raised.value.reason


def rebuilt(session):
    """Every request of every call, in order."""
    requests = []
    for seq in positions(session, *BEGINNINGS):
        last = session.model_request(seq)
        requests += [session.model_request(seq, number=n) for n in range(1, last.count)]
        requests.append(last)
    return requests
