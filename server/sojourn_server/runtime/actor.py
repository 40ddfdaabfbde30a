"""Whoever a request is from."""

from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault


@dataclass(frozen=True, slots=True)
class Actor:
    tenant: str
    name: str = ""
    traceparent: str = ""
    barred_wait: str = ""  # a kind of wait that it may not give a result for

    def permit(self, state: State, command: pb.Command | None) -> None:
        """May refuse a command, or with None an attach, once the session's state is known.

        It can be asked twice for one command, the first time with an empty state.
        """
        wait = state.waits.get(command.tool_result.wait_id) if command else None
        if wait and wait.WhichOneof("kind") == self.barred_wait:
            scope = "review" if wait.HasField("reconcile") else "chat"
            message = f"answering a {self.barred_wait} wait needs a token with the scope {scope}"
            raise Fault(Code.PERMISSION_DENIED, "MISSING_SCOPE", message)
