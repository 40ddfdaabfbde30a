"""The two ways to deal with a live session: post it a job, or watch it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import State
from sojourn_server.errors import Fault


@dataclass(slots=True)
class Job:
    decide: Callable[[Draft], Any]
    """May raise a Fault, before it emits anything."""
    done: Callable[[Any], None] | None = None
    """Gets what `decide` returned, once that is on disk and before the events go out."""
    failed: Callable[[Fault], None] | None = None
    """With none, the job is the server's own and is tried again until the store takes it."""
    command: pb.Command | None = None
    creates: bool = False
    step: int = 0
    """The step whose outcome it brings."""

    @property
    def is_own(self) -> bool:
        return self.failed is None

    def answer(self, result: object) -> None:
        if not isinstance(result, Fault):
            if self.done:
                self.done(result)
        elif self.failed:
            self.failed(result)


class Watcher(Protocol):
    """Follows a session, and keeps it in memory meanwhile."""

    def published(self, events: list[pb.Event], state: State) -> None: ...

    def previewed(self) -> None: ...

    def close(self, fault: Fault) -> None: ...
