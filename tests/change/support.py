"""What the tests of past requests share."""

from tests.history.support import PNG as PNG

APIS = ["openai-chat", "openai-responses", "anthropic"]
BEGINNINGS = "reply_started", "compaction_started", "loop_plan_started", "check_started"


def positions(session, *kinds):
    return [event.seq for event in session.events() if event.WhichOneof("kind") in kinds]


def rebuilt(session):
    """Every request of every call, in order."""
    requests = []
    for seq in positions(session, *BEGINNINGS):
        last = session.model_request(seq)
        requests += [session.model_request(seq, number=n) for n in range(1, last.count)]
        requests.append(last)
    return requests
