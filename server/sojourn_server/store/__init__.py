"""Where journals are kept. The SQL is written once, over a small `Database` interface."""

from sojourn_server.store.database import Conflict, Damaged, StoreError
from sojourn_server.store.journal import Commit, SessionRef, Stored
from sojourn_server.store.store import Store

__all__ = ["Commit", "Conflict", "Damaged", "SessionRef", "Store", "StoreError", "Stored"]
