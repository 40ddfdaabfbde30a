"""AsyncSession, whose methods the blocking `sojourn.Session` also runs."""

from sojourn._session.chat import Chat


class AsyncSession(Chat):
    """A conversation on the server, from `AsyncClient.session`. It needs no closing."""

    def __repr__(self) -> str:
        return f"AsyncSession({self.id!r})"
