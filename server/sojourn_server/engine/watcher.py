"""What a live session asks of those who follow it."""

from typing import Protocol

from sojourn_server.core import views
from sojourn_server.core.state import State
from sojourn_server.errors import Fault


class Watcher(Protocol):
    """Follows a session, and keeps it in memory meanwhile."""

    def published(self, events: list[views.Published], state: State) -> None: ...

    def previewed(self) -> None: ...

    def close(self, fault: Fault) -> None: ...
