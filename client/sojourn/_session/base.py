"""The base class of the parts that make up AsyncSession."""

from typing import Any

from sojourn._remote import Remote


class SessionBase:
    def __init__(self, remote: Remote, output: Any = None) -> None:
        self._remote = remote
        self._output = output

    @property
    def id(self) -> str:
        """The session's id. It is known before the session is created."""
        return self._remote.id
