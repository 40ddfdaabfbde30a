"""An end user takes only the calls that are for them, and ends no pause but their own."""


def _by_user(event):
    return event.actor.startswith("user-")


class EndUsers:
    def __init__(self, session):
        self._paused_by_other = False
        self._backends_calls = set()

    def session_paused(self, event, body):
        if event.actor or body.checkpoint or body.by_parent:
            assert body.by_user == _by_user(event), "an end user's pause passes for an operator's"
        self._paused_by_other = not body.by_user

    def session_resumed(self, event, body):
        assert not (_by_user(event) and self._paused_by_other), "an end user ends another's pause"

    def turn_queued(self, event, body):
        if event.actor.startswith("client"):
            assert not body.by_user, "a backend's turn passes for an end user's"

    def secrets_reserved(self, event, body):
        assert not _by_user(event), "an end user keeps a secret from themselves"

    def wait_started(self, event, body):
        if (offer := body.wait.client_tool).for_user:
            self._backends_calls.discard(offer.call.id)
        else:
            self._backends_calls.add(offer.call.id)

    def tool_started(self, event, body):
        is_backends = body.call.id in self._backends_calls
        assert not (_by_user(event) and is_backends), "an end user runs the backend's tool"
