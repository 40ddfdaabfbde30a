"""Each function takes a safeguard out of a server's process, for the checker to catch."""

from sojourn_server.core import commands
from sojourn_server.runtime.host import Host
from sojourn_server.store import journal
from sojourn_server.store.cluster import Cluster
from sojourn_server.store.postgres import Postgres


def deduplication():
    decide = commands.decide
    commands.decide = lambda draft, command, actor, earlier: decide(draft, command, actor, None)


def fencing():
    """A node that was taken for dead keeps its sessions, and nothing stops its writes."""

    async def keep_all(_):
        pass

    Host.drop_all = keep_all
    Cluster._certain = True
    Postgres.node = property(lambda _: 0, lambda *_: None)
    journal._INSERT_EVENT += " ON CONFLICT DO NOTHING"  # the journal's key is a fence of its own
