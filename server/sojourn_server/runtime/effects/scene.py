"""What every step is given."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import MappingProxyType

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.core.outcomes import Outcome
from sojourn_server.core.state import State
from sojourn_server.runtime.history import History
from sojourn_server.runtime.preview import Preview
from sojourn_server.runtime.services import Services
from sojourn_server.store import SessionRef
from sojourn_server.tools import Context

Effect = Callable[[], Awaitable[Outcome]]

HOOK_TIMEOUT = 60  # seconds for a guard, a context provider or a Python planner


@dataclass(slots=True)
class Scene:
    services: Services
    ref: SessionRef
    history: History
    began: pb.Event
    preview: Preview | None = None

    def context(self, state: State, options: pb.TurnOptions, call_id: str = "") -> Context:
        """What users' code is told of where it runs."""
        # The time of creation tells apart sessions that had one id in different stores.
        identity = f"{self.ref.tenant}\0{self.ref.id}\0{state.created_ms}\0{call_id}"
        return Context(
            session_id=self.ref.id,
            tenant=self.ref.tenant,
            agent=state.agent.name,
            turn=self.began.turn,
            metadata=MappingProxyType(state.metadata),
            data=schemas.parse(options.context_json) if options.context_json else None,
            idempotency_key=hashlib.sha256(identity.encode()).hexdigest()[:32] if call_id else "",
        )
