"""What the store's tests share."""

import contextlib

from sojourn_server.config import load
from sojourn_server.store import Store


@contextlib.asynccontextmanager
async def opened(folder):
    """The folder's store, with no server on it."""
    store = await Store.open(load({}, store=str(folder / "sojourn.db")))
    try:
        yield store
    finally:
        await store.close()
