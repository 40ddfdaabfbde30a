"""The sum of what has been spent from each budget. It outlives the sessions that spent it.

Each node adds to rows of its own, so that no node's commit waits for another's.
"""

from collections.abc import Iterable

from sojourn import v1 as pb
from sojourn_server.core.session.budgets import Charge
from sojourn_server.store.database import Database, Row, Write
from sojourn_server.store.leases import Leases
from sojourn_server.store.rows import hash64

# A provider's absurd figure must not overflow a column.
_MOST = 2**61
_OPENING = -1
_INSERT = "INSERT INTO budgets VALUES (?, ?, ?, ?) ON CONFLICT (budget, node, measure)"
_OPEN = f"{_INSERT} DO NOTHING"
_ADD = f"""{_INSERT} DO UPDATE SET amount = budgets.amount + excluded.amount
    WHERE budgets.amount < {_MOST}"""


class Budgets:
    def __init__(self, database: Database, leases: Leases) -> None:
        self._database = database
        self._leases = leases

    async def spent(self, tenant: str, budget_id: str) -> pb.Usage | None:
        """None where nothing has been counted yet."""
        sql = "SELECT measure, amount FROM budgets WHERE budget = ?"
        usage, rows = pb.Usage(), await self._database.fetch(sql, hash64(tenant, budget_id))
        for measure, amount in rows:
            setattr(usage, measure, min(getattr(usage, measure) + amount, _MOST))
        return usage if rows else None

    def writes(self, tenant: str, charges: Iterable[Charge]) -> list[Write]:
        opened, added = list[Row](), list[Row]()
        for budget_id, _, cost, opening in charges:
            key = hash64(tenant, budget_id)
            opened += _rows(key, _OPENING, opening or pb.Usage())
            added += _rows(key, self._leases.node, cost)
        return [(sql, rows) for sql, rows in ((_OPEN, opened), (_ADD, added)) if rows]


def _rows(key: int, node: int, usage: pb.Usage) -> list[Row]:
    return [(key, node, field.name, min(int(count), _MOST)) for field, count in usage.ListFields()]
