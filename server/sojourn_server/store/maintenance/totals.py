"""Compares the ledger's totals by day with the records that they sum up."""

from collections.abc import AsyncIterator

from sojourn_server.store.ledger import TOTALS, add_to
from sojourn_server.store.maintenance.audit import Flaw
from sojourn_server.store.maintenance.view import View
from sojourn_server.store.totals import DAY_OF_CALL, MEASURES


async def wrong_totals(view: View) -> AsyncIterator[Flaw]:
    for table in TOTALS:
        for tenant, surplus in await view.fetch(_differences(table)):
            problem = f"its totals of {tenant!r} differ from the ledger's records"
            if surplus > 0:
                problem += f", which seem to have lost {surplus:,} calls"
            mend = f"DELETE FROM {table} WHERE tenant = ?", add_to(table, "ledger WHERE tenant = ?")
            yield Flaw(table, problem, [(sql, [(tenant,)]) for sql in mend])


def _differences(table: str) -> str:
    """Selects each tenant with a wrong total, and how many calls its totals have too many."""
    key = TOTALS[table]
    records = ", ".join(f"-({measure})" for measure in MEASURES.values())
    return f"""SELECT tenant, sum(surplus) FROM (
        SELECT tenant, sum(calls) AS surplus FROM (
            SELECT {key}, {", ".join(MEASURES)} FROM {table}
            UNION ALL SELECT {key.replace("day", DAY_OF_CALL)}, {records} FROM ledger
        ) AS counted GROUP BY {key} HAVING {" OR ".join(f"sum({name}) != 0" for name in MEASURES)}
    ) AS wrong GROUP BY tenant ORDER BY tenant"""
