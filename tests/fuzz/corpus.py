"""Real journals and commands of every feature, from the newest fixture of the stored format."""

import contextlib
import functools
import gzip
import itertools
import json
import sqlite3
import tempfile
from pathlib import Path

from google.protobuf.json_format import ParseDict

from sojourn import v1 as pb
from sojourn_server.api.archive import Encoder, Kind
from sojourn_server.core.units import blob_id_of
from sojourn_server.store.schema import MIGRATIONS
from tests.compatibility.stories import FOREVER
from tests.compatibility.write_fixture import FIXTURES
from tests.fuzz.messages import Samples
from tests.harness import command
from tests.store.support import events_in

_FOLDER = FIXTURES / f"format-{len(MIGRATIONS)}"
_BLOBS = "SELECT data, pieces FROM blobs"
# No story has a loop of these kinds.
_SCHEDULES = [{"cron": {"expression": "0 2 * * *", "time_zone": "UTC"}}, {"model_planner": {}}] * 2


def _unzipped(name):
    return gzip.decompress((_FOLDER / name).read_bytes())


def _whole(database, data, pieces):
    sql = "SELECT data FROM blob_pieces WHERE blob = ? ORDER BY number"
    return data + b"".join(piece for (piece,) in database.execute(sql, (pieces,)))


class Corpus:
    def __init__(self):
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "store")).write_bytes(_unzipped("store.sqlite.gz"))
            with contextlib.closing(sqlite3.connect(path)) as database:
                rows = database.execute("SELECT session, body FROM events ORDER BY 1, seq")
                self.journals = [
                    events_in(body for _, body in group if len(body) < 200_000)
                    for _, group in itertools.groupby(rows, lambda row: row[0])
                ]
                self.blobs = [_whole(database, *row) for row in database.execute(_BLOBS).fetchall()]
        noted = json.loads(_unzipped("expected.json.gz"))["commands"]
        commands = [ParseDict(each["command"], pb.Command()) for each in noted]
        commands += [command(start_loop={"spec": FOREVER | each}) for each in _SCHEDULES]
        self.command_samples = Samples(commands)
        self.event_samples = Samples(itertools.chain(*self.journals))

    def export(self, events, memories=(), *, stray_blobs=False):
        """A file with a right checksum, whatever is in it."""
        encoder = Encoder()
        records = [encoder.begin("exported")]
        blobs = {blob_id_of(data).encode(): data for data in self.blobs}
        for body in (event.SerializeToString() for event in events):
            for blob_id in [each for each in blobs if each in body or stray_blobs]:
                records.append(encoder.record(Kind.BLOB, blobs.pop(blob_id)))
            records.append(encoder.record(Kind.EVENT, body))
        records += [encoder.record(Kind.MEMORY, each.SerializeToString()) for each in memories]
        return b"".join([*records, encoder.end()])


corpus = functools.cache(Corpus)
