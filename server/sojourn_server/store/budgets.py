"""The sum of what has been spent from each budget. It lasts while any session draws on it.

Each node writes only rows of its own, so no node's commit waits for another's, and none deadlocks.
"""

from collections.abc import Iterable, Sequence

from sojourn import v1 as pb
from sojourn_server.core.session.budgets import Charge
from sojourn_server.store.database import Database, Row, Write, marks
from sojourn_server.store.leases import Leases
from sojourn_server.store.rows import hash64

# A provider's absurd figure must not overflow a column.
_MOST = 2**61
_INSERT = "INSERT INTO budgets VALUES (?, ?, ?, ?) ON CONFLICT (budget, node, measure)"
_OPEN = f"{_INSERT} DO NOTHING"
_ADD = f"""{_INSERT} DO UPDATE SET amount = budgets.amount + excluded.amount
    WHERE budgets.amount < {_MOST}"""
_JOIN = "INSERT INTO budget_users VALUES (?, ?) ON CONFLICT DO NOTHING"
_JOIN_IF_THERE = """INSERT INTO budget_users SELECT key, ? FROM sessions WHERE key = ?
    ON CONFLICT DO NOTHING"""


def dropping(keys: Sequence[int]) -> list[Write]:
    """Erases the budgets that only these sessions draw on."""
    among = f"session IN ({marks(len(keys))})"
    theirs = f"""SELECT budget FROM budget_users mine WHERE {among} AND NOT EXISTS (
        SELECT 1 FROM budget_users other WHERE other.budget = mine.budget AND NOT other.{among})"""
    return [
        (f"DELETE FROM budgets WHERE budget IN ({theirs})", [(*keys, *keys)]),
        (f"DELETE FROM budget_users WHERE {among}", [keys]),
    ]


def sharing(tenant: str, budget_ids: Sequence[str], original: int, fork: int) -> list[Write]:
    """Notes that a fork and its original both draw on these, so that either keeps the sums."""
    budgets = sorted(hash64(tenant, each) for each in budget_ids)
    return [
        (_JOIN_IF_THERE, [(each, original) for each in budgets]),
        (_JOIN, [(fork, each) for each in budgets]),
    ]


class Budgets:
    def __init__(self, database: Database, leases: Leases) -> None:
        self._database = database
        self._leases = leases

    async def spent(self, tenant: str, budget_id: str) -> pb.Usage | None:
        """None where nothing has been counted yet."""
        # A negative node holds what was spent before the budget applied. Only one of those counts.
        sql = """SELECT measure, max(amount) FROM budgets WHERE budget = ?
            GROUP BY measure, CASE WHEN node < 0 THEN -1 ELSE node END"""
        usage, rows = pb.Usage(), await self._database.fetch(sql, hash64(tenant, budget_id))
        for measure, amount in rows:
            setattr(usage, measure, min(getattr(usage, measure) + amount, _MOST))
        return usage if rows else None

    def writes(self, tenant: str, session: int, charges: Iterable[Charge]) -> list[Write]:
        opened, added, joined = list[Row](), list[Row](), list[Row]()
        for budget_id, _, cost, opening in charges:
            key = hash64(tenant, budget_id)
            opened += _rows(key, -1 - self._leases.node, opening or pb.Usage())
            added += _rows(key, self._leases.node, cost)
            joined.append((session, key))
        return [each for each in ((_OPEN, opened), (_ADD, added), (_JOIN, joined)) if each[1]]


def _rows(key: int, node: int, usage: pb.Usage) -> list[Row]:
    return [(key, node, field.name, min(int(count), _MOST)) for field, count in usage.ListFields()]
