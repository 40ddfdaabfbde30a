"""Which server may write a session. With a store of its own, a server holds them all."""

from collections.abc import Awaitable, Callable, Mapping

from sojourn_server.errors import Code, Fault


class Elsewhere(Fault):
    """Another node holds the session."""

    def __init__(self, address: str) -> None:
        super().__init__(
            Code.UNAVAILABLE, "SESSION_MOVING", "the session is changing nodes: try again"
        )
        self.address = address


class Leases:
    shared = False
    node = 0
    secret = ""
    """What the nodes of one store know each other by."""

    async def join(
        self, address: str, lost: Callable[[], Awaitable[None]], freed: Callable[[], None]
    ) -> None:
        """`lost` must drop every session: the others took this node for dead.

        `freed` is called when another node has left sessions behind that may need a holder.
        """

    async def identity(self) -> str:
        """What tells a shared store from all others. It is secret."""
        return ""

    def tell(self, news: str) -> None:
        """Sends a line to the other nodes. It can be lost, so it may only hurry what they do."""

    def listen(self, hear: Callable[[str], None]) -> None:
        """`hear` is given each line that another node tells."""

    async def any_address(self) -> str | None:
        """Where a live node listens, if there is one."""
        return None

    async def other_addresses(self) -> list[str]:
        """Where the other live nodes listen."""
        return []

    async def run(self, revisions: Mapping[str, str]) -> None:
        """Lets the other nodes know which revision of each agent this one has now."""

    async def another_runs(self, agent: str, revision: str) -> bool:
        return False

    async def claim(self, tenant: str, session_id: str) -> None:
        """Raises Elsewhere."""

    def release(self, tenant: str, session_id: str, *, unfinished: bool = False) -> None:
        """`unfinished` asks the other nodes to take the session up at once."""

    def check(self) -> None:
        """Raises StoreError unless it is certain that no other node has taken its sessions."""

    async def confirm(self) -> None:
        """Waits until `check` would pass."""

    async def leave(self) -> None:
        pass
