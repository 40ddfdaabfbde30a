"""Each function takes a safeguard out of a server or a worker, for the checker to catch."""

from sojourn import Worker
from sojourn_server.access import callers
from sojourn_server.core import billing
from sojourn_server.engine.host import Host
from sojourn_server.models.tabs import Tab
from sojourn_server.store import journal
from sojourn_server.store.cluster import Cluster
from sojourn_server.store.journal import Journal
from sojourn_server.store.postgres import Postgres


def deduplication():
    async def none_found(*_):
        return {}

    Journal.first_events = none_found


def continuity():
    """A reload takes every token for a narrowed one."""
    callers._covers = lambda *_: False


def estimates():
    """A call that is cut, or that a kill ends, leaves no record."""
    billing.assume_cut_calls = lambda _: None
    Tab.records = lambda tab: tab._ended
    Tab.close = lambda *_: None


def fencing():
    """A node that was taken for dead keeps its sessions, and nothing stops its writes."""

    async def keep_all(_):
        pass

    Host.drop_all = keep_all
    Cluster._certain = True
    Postgres.node = property(lambda _: 0, lambda *_: None)
    journal._INSERT_EVENT += " ON CONFLICT DO NOTHING"  # the journal's key is a fence of its own


def tickets():
    """A worker that connects again does not say which calls it has begun."""
    converse = Worker._converse

    async def forgetful(self, io):
        self._calls = {}
        await converse(self, io)

    Worker._converse = forgetful
