"""The recorders' files: makes this process's, and reads those that dead processes have left."""

import contextlib
import fcntl
import glob
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sojourn import forks
from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.engine.crashes.verdict import Sighting
from sojourn_server.recorder import (
    HEADER,
    OVERFLOW,
    SIZE,
    SLOT,
    SLOTS_END,
    STEADY,
    TALLIED,
    TALLY,
    WAITING,
)

_FATAL_THREAD = re.compile(r"^Current thread 0x(\w+).*\n(?:  .*\n)*", re.MULTILINE)
log = logging.getLogger(__name__)


class Tallied(NamedTuple):
    session: int
    began: int
    usage: pb.Usage


@dataclass(slots=True)
class Wreck:
    run: int
    sightings: list[Sighting] = field(default_factory=list)
    tallies: list[Tallied] = field(default_factory=list)
    dump: str = ""
    """The fatal signal and the stack of the thread that got it, if that is how it ended."""


class Recordings:
    """A process holds a lock on its file, so a file with no lock is a dead one's."""

    def __init__(self, config: Config, identity: str) -> None:
        """`identity` tells one shared store from another, and is empty for a store of its own."""
        if identity:
            # The nodes of one machine read each other's files, whatever their folders.
            self._folder = Path(tempfile.gettempdir())
            store = hashlib.sha256(identity.encode()).hexdigest()[:16]
            self._prefix = f"sojourn-{store}.running-"
        else:
            path = config.path(config.store).resolve()
            self._folder, self._prefix = path.parent, f"{path.name}.running-"

    def _path(self, run: int) -> Path:
        return self._folder / f"{self._prefix}{run}"

    @contextlib.contextmanager
    def own(self, run: int) -> Iterator[int]:
        """Gives a descriptor, or -1 where no file can be written."""
        path, file = self._path(run), -1
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(
                    os.close, made := os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
                )
                stack.callback(path.unlink, missing_ok=True)
                # It is opened again for the lock, or a forked child's map would hold that.
                stack.callback(os.close, lock := os.open(path, os.O_RDWR))
                stack.enter_context(forks.unshared_descriptor(lock))
                fcntl.flock(lock, fcntl.LOCK_EX)
                # A page that had no room on the disk would end the process when it was touched.
                if os.write(made, bytes(SIZE)) == SIZE:
                    file = made
            except OSError as error:
                log.info("crashes will be traced through the store alone: %s", error)
            if file < 0:
                stack.close()
            yield file

    def exists(self, run: int) -> bool:
        return self._path(run).exists()

    def wrecks(self) -> Generator[Wreck, None, None]:
        """Each file is removed when the next wreck is asked for, so only once it has been used."""
        for path in list(self._folder.glob(f"{glob.escape(self._prefix)}*")):
            with contextlib.suppress(OSError), path.open("rb") as file:
                # A lock that is shared lets every node that needs the verdict work it out.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if (
                    os.fstat(file.fileno()).st_uid == os.getuid()
                    and len(data := file.read()) >= SIZE
                ):
                    yield _read(data)
                    path.unlink()


def _read(data: bytes) -> Wreck:
    loop_thread, on_loop, run = HEADER.unpack_from(data)
    dump = data[SIZE:].decode(errors="replace")
    fatal = _FATAL_THREAD.search(dump)
    fatal_thread = int(fatal[1], 16) if fatal else None
    wreck = Wreck(run, dump=dump.partition("\n")[0] + (f"\n{fatal[0].rstrip()}" if fatal else ""))
    for slot, fields in enumerate(SLOT.iter_unpack(data[:SLOTS_END])):
        key, thread, users, watched, stir, subject = fields
        if key and slot > OVERFLOW:
            threads = {thread, loop_thread if slot == on_loop else 0}
            sighting = Sighting(
                key,
                subject.rstrip(b"\0").decode(errors="replace"),
                users=users or bool(thread),
                running=stir != WAITING or slot == on_loop,
                steady=stir == STEADY,
                unwatched=bool(thread) and not watched,
                signalled=fatal_thread in threads,
            )
            wreck.sightings.append(sighting)
    for key, began, *counts in TALLY.iter_unpack(data[SLOTS_END:SIZE]):
        if key:
            usage = pb.Usage(**dict(zip(TALLIED, counts, strict=True)))
            wreck.tallies.append(Tallied(key, began, usage))
    if dump and not any(each.signalled for each in wreck.sightings):
        # The signal came in a thread or a callback that some work had started for itself.
        for sighting in [each for each in wreck.sightings if each.users] or wreck.sightings:
            sighting.presumed = True
    return wreck
