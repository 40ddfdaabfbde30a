"""What the parts of a session share."""

from typing import Any

from sojourn import v1 as pb
from sojourn._remote import Remote


class SessionBase:
    def __init__(self, remote: Remote, output: Any = None) -> None:
        self._remote = remote
        self._output = output

    @property
    def id(self) -> str:
        """The session's id. It is known before the session is created."""
        return self._remote.id

    async def info(self) -> pb.Session:
        """The session as it stands: status, active turn, queue, waits, usage, loops and spec."""
        return await self._remote.state()
