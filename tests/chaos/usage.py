"""Holds the ledger against the model calls that the provider has seen."""

import collections
import contextlib
import sqlite3

_RECORDS = """SELECT estimated, input_tokens, output_tokens FROM ledger
    UNION ALL SELECT estimated, input_tokens, output_tokens FROM ledger_recent"""


class Provider:
    """The provider's own books."""

    def __init__(self):
        self.taken = 0  # the requests that it did not refuse, whether or not it got to finish
        self.reported = collections.Counter()  # the counts of tokens that it gave

    def report(self, request):
        """Counts that tell this call from nearly all others."""
        self.reported[counts := (request.tokens, 1 + self.reported.total() % 251)] += 1
        return counts


async def records_in(store):
    if not str(store).startswith("postgres"):
        with contextlib.closing(sqlite3.connect(store)) as database:
            return database.execute(_RECORDS).fetchall()
    import asyncpg

    connection = await asyncpg.connect(store)
    try:
        return [tuple(row) for row in await connection.fetch(_RECORDS)]
    finally:
        await connection.close()


def problems(provider, records, total):
    """A call that was cut or killed may be an estimate, and so may one that a kill forestalled."""
    exact = collections.Counter(record[1:] for record in records if not record[0])
    if further := exact - provider.reported:
        yield f"miscounted: these records are no estimates, and no call's: {further}"
    if len(records) < provider.taken:
        yield f"miscounted: the provider took {provider.taken} calls, not {len(records)}"
    summed = len(records), sum(record[1] for record in records)
    if (total.calls, total.usage.input_tokens) != summed:
        yield f"miscounted: the records add up to {summed}, and not to {total}"
