"""The waits that `sojourn reviews list` shows: whose each is, and for how long it has waited."""

import contextlib
import time
from typing import Any, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

import sojourn
from sojourn import v1 as pb
from sojourn.durations import duration_text
from sojourn_server.cli.output import brief, exact, exact_lines
from sojourn_server.cli.waits import choices_shown, command_for, needs_person, subject
from sojourn_server.cli.words import when


class Listed(NamedTuple):
    session: pb.Session
    wait: pb.Wait
    subject: str
    start_time: Timestamp | None
    """It is None where the token cannot read the journal that has it."""

    @property
    def age(self) -> int | None:
        return self.start_time and max(int(time.time()) - self.start_time.seconds, 0)

    def as_json(self) -> dict[str, Any]:
        return {
            "session_id": self.session.id,
            "wait": self.wait,
            "subject": self.subject,
            "owner": self.session.owner,
            "agent": self.session.agent.name,
            "workflow": self.session.workflow,
            "metadata": dict(self.session.metadata),
            "start_time": self.start_time,
            "age_seconds": self.age,
        }

    def as_text(self) -> str:
        session_id, wait = self.session.id, self.wait
        expiry = f" (until {when(wait.expire_time)})" if wait.HasField("expire_time") else ""
        head = f"{session_id}  {wait.id}  {wait.WhichOneof('kind')}: {exact(wait.reason)}{expiry}"
        advice = [command_for(session_id, wait)] if wait.HasField("secret") else []
        lines = head, self._origin(), exact_lines(self.subject), *choices_shown(wait), *advice
        return "\n  ".join(lines)

    def _origin(self) -> str:
        state, age = self.session, self.age
        facts = {
            "waiting": "" if age is None else duration_text(age),
            "owner": state.owner,
            "workflow" if state.workflow else "agent": state.workflow or state.agent.name,
            "metadata": " ".join(map("=".join, sorted(state.metadata.items()))),
        }
        return ", ".join(f"{name} {brief(value, 300)}" for name, value in facts.items() if value)


async def listed_waits(client: sojourn.AsyncClient, session_id: str) -> list[Listed]:
    state = await client.get_session(session_id)
    return [
        Listed(
            state,
            wait,
            await subject(client, session_id, wait),
            await _start_time(client.session(wait.child_session_id or session_id), wait),
        )
        for wait in filter(needs_person, state.waits)
    ]


async def _start_time(session: sojourn.AsyncSession, wait: pb.Wait) -> Timestamp | None:
    """A wait's id ends with the position of the event that began it."""
    if (position := wait.id.rpartition("_")[2]).isdecimal():
        with contextlib.suppress(sojourn.PermissionDeniedError, sojourn.NotFoundError):
            async with contextlib.aclosing(session.events(int(position) - 1)) as events:
                return (await anext(events)).time
    return None
