"""Evidence from a file under a root."""

import contextlib
import errno
import os
import stat
from pathlib import Path
from typing import Any

from sojourn_server.config import Config
from sojourn_server.config.commands import varies
from sojourn_server.hooks import Assignment
from sojourn_server.providers.base import EvidenceProvider
from sojourn_server.providers.builtin import documents
from sojourn_server.providers.builtin.configured import Configured
from sojourn_server.providers.builtin.folders import (
    check_in_own_folder,
    evidence_folder,
    fixed_folder,
)
from sojourn_server.providers.readings import MAX_VALUE_BYTES, too_large
from sojourn_server.providers.results import Absent, Finding, Unavailable
from sojourn_server.tools.threads import Threads


class File(Configured, EvidenceProvider):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, name)
        self._config, self._section = config, config.evidence[name]
        fixed_folder(config, self._section.root, "root")
        self._threads = Threads(name)

    async def acquire(self, pin: Any, assignment: Assignment) -> Finding:
        path = documents.fill_path(self._section.file, assignment)
        root = evidence_folder(self._config, self._section.root, assignment)
        check_in_own_folder(root / path, self._section.file, assignment.context)
        return await self._threads.run(lambda: self._read(Path(os.path.realpath(root)), path))

    def _read(self, root: Path, path: str) -> Finding:
        # The disk may just not be mounted, so this does not show that the file is absent.
        if not (varies(self._section.root) or root.is_dir()):
            return Unavailable("its root folder is missing")
        if not (real := Path(os.path.realpath(root / path))).is_relative_to(root):
            raise documents.outside(path)
        try:
            with contextlib.ExitStack() as stack:
                descriptor = _open_below(root, real, stack)
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    return Unavailable(f"{path} is not a regular file")
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    data = file.read(MAX_VALUE_BYTES + 1)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return Absent(f"there is no file {path}")
            return Unavailable(f"cannot read {path}: {error.strerror}")
        if len(data) > MAX_VALUE_BYTES:
            raise too_large("file")
        return documents.cited(self._section, documents.decode(data, path), path, data)


def _open_below(root: Path, real: Path, stack: contextlib.ExitStack) -> int:
    """Opens a path and follows no link, since one made after it was resolved could lead out."""
    descriptor = os.open(root, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    for part in real.relative_to(root).parts:
        # Opening a named pipe would otherwise wait for a writer.
        descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        stack.callback(os.close, descriptor)
    return descriptor
