"""Cuts a large job into slices, so that other sessions' commits get in between."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from sojourn_server.store.database import Damaged, Database

SLICE_ROWS = 500
SLICE_BYTES = 512 * 1024


class Table(NamedTuple):
    """A table whose rows each belong to a session or a blob."""

    name: str
    owner: str
    order: str
    """The column that tells one owner's rows apart."""
    before_all: int | str
    weight: str
    """SQL for the bytes that copying or erasing a row moves."""

    @property
    def in_slice(self) -> str:
        return f"{self.owner} = ? AND {self.order} > ? AND {self.order} <= ?"


class Slice(NamedTuple):
    """The parameters of `Table.in_slice`."""

    owner: int
    after: int | str
    through: int | str


def of_blob(column: str) -> str:
    """SQL for something of the blob that a row of `blob_refs` names."""
    return f"""coalesce((SELECT {column} FROM blobs
        WHERE blobs.tenant = blob_refs.tenant AND blobs.id = blob_refs.id), 0)"""


EVENTS = Table("events", "session", "seq", 0, "length(body)")
MEMORIES = Table("memories", "session", "key", 0, "length(body)")
BLOB_REFS = Table("blob_refs", "session", "id", "", of_blob("length(data)"))
FEEDBACK = Table("feedback", "session", "turn", 0, "0")
FAILURES = Table("failures", "session", "seq", 0, "0")
BLOB_PIECES = Table("blob_pieces", "blob", "number", -1, "length(data)")


async def slices(
    database: Database, table: Table, owner: int, *, most_rows: int = SLICE_ROWS
) -> AsyncIterator[Slice]:
    """Covers the owner's rows in order. Around damage, each row is a slice of its own."""
    source = f"""FROM {table.name} WHERE {table.owner} = ? AND {table.order} > ?
        ORDER BY {table.order} LIMIT {most_rows}"""
    after = table.before_all
    while True:
        try:
            rows = await database.fetch(
                f"SELECT {table.order}, {table.weight} {source}", owner, after
            )
        except Damaged:
            # This reads only an index.
            rows = await database.fetch(
                f"SELECT {table.order}, {SLICE_BYTES} {source}", owner, after
            )
        filled = 0
        for place, weight in rows:
            if (filled := filled + (weight or 0)) >= SLICE_BYTES or place == rows[-1][0]:
                yield Slice(owner, after, place)
                after, filled = place, 0
        if len(rows) < most_rows:
            return
