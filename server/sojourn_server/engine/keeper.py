"""What a live session needs of the host that keeps it in memory."""

from typing import Protocol, TypeVar

from sojourn_server.memory import Pool

_S_contra = TypeVar("_S_contra", contravariant=True)


class Keeper(Protocol[_S_contra]):
    draining: bool
    pool: Pool

    def grew(self, session: _S_contra) -> None: ...

    def is_out_of_room(self, tenant: str) -> bool: ...

    def rested(self, session: _S_contra) -> None:
        """The session has no input left."""

    def rouse(self, tenant: str, child_ids: list[str]) -> None:
        """The session has woken, and has these children at work."""
