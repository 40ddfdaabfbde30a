"""Writes a fixture with this version's server: python -m tests.compatibility.write_fixture NAME

A release that changes a stored format, or adds a kind of event, adds a fixture. One that has been
released never changes: it stands for the data that users have. Until its name is in RELEASED, the
same command writes it again.
"""

import argparse
import asyncio
import contextlib
import gzip
import json
import re
import shutil
import tempfile
from pathlib import Path

from sojourn_server.testing import ScriptedServer
from tests.compatibility.agents import CONFIG
from tests.compatibility.reading import joined, read_store
from tests.compatibility.stories import SITTINGS, Story, deleted
from tests.harness import Client

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = {"format-1"}


@contextlib.asynccontextmanager
async def serving(store):
    async with (
        ScriptedServer(None, CONFIG, store=str(store)) as server,
        Client(server.address) as client,
    ):
        yield client, server.model


async def make_files(store):
    commands, files = [], {}
    for stories in SITTINGS:
        async with serving(store) as (client, model):
            for tell in stories:
                await tell(Story(client, model, tell.__name__, commands))
    async with serving(store) as (client, _):
        read = await read_store(client)
        for name, each in read["sessions"].items():
            if "parent" not in each["session"]:
                files[f"{name}.sojourn"] = await joined(client.ExportSession(session_id=name))
    expected = {"store": read, "commands": commands, "deleted": [deleted.__name__]}
    files["expected.json"] = json.dumps(expected, indent=1, ensure_ascii=False).encode()
    return files | {store.name: store.read_bytes()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a folder under fixtures/, such as format-2")
    if not re.fullmatch(r"format-[\w.]+", name := parser.parse_args().name):
        parser.error("the name must be such as format-2")
    folder = FIXTURES / name
    if folder.name in RELEASED:
        parser.error(f"{folder.name} has been released, and never changes")
    with tempfile.TemporaryDirectory() as scratch:
        files = asyncio.run(make_files(Path(scratch, "store.sqlite")))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


if __name__ == "__main__":
    main()
