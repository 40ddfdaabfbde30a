"""Evidence of what has changed in a working tree since the instance opened."""

import contextlib
import functools
import re
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any

from sojourn_server.config import Config
from sojourn_server.hooks import Assignment
from sojourn_server.providers.base import EvidenceProvider
from sojourn_server.providers.builtin import documents
from sojourn_server.providers.builtin.configured import Configured, folder
from sojourn_server.providers.builtin.processes import Runner
from sojourn_server.providers.readings import MAX_VALUE_BYTES, too_large
from sojourn_server.providers.results import Finding, ProviderRefused, Trouble, Value
from sojourn_server.tools.threads import Threads

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_GIT = ("git", "--literal-pathspecs", "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null")
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--relative")


class GitDiff(Configured, EvidenceProvider):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, name)
        self._section = config.evidence[name]
        self._folder = folder(config, "git", self._section.git)
        self._runner = Runner(self._folder, MAX_VALUE_BYTES + 1, merge=False)
        self._threads = Threads(name)

    async def pin(self, settings: Mapping[str, Any]) -> str:
        baseline = self._section.baseline or "HEAD"
        try:
            commit = await self._git(
                "rev-parse", "--verify", "--end-of-options", baseline + "^{commit}"
            )
        except Trouble as trouble:
            raise ProviderRefused(f"there is no baseline {baseline!r}: {trouble}") from None
        return commit.strip()

    def accepts(self, pin: Any) -> bool:
        return isinstance(pin, str) and bool(_COMMIT.fullmatch(pin))

    async def acquire(self, pin: Any, assignment: Assignment) -> Finding:
        paths = [documents.fill_path(path, assignment) for path in self._section.paths]
        index = self._folder / (await self._git("rev-parse", "--git-path", "index")).strip()
        # A diff shows new files only once an index lists them. They are added to a copy, so that
        # the user's own index does not change.
        with tempfile.TemporaryDirectory() as scratch:
            copy = f"{scratch}/index"
            with contextlib.suppress(FileNotFoundError):
                await self._threads.run(functools.partial(shutil.copy2, index, copy))
            await self._git("add", "--intent-to-add", ".", GIT_INDEX_FILE=copy)
            diff = await self._git(*_DIFF, pin, "--", *paths, GIT_INDEX_FILE=copy)
        return Value(diff, f"git diff {pin}")

    async def _git(self, *arguments: str, **env: str) -> str:
        status, output, errors = await self._runner.run([*_GIT, *arguments], env)
        if status:
            raise Trouble(f"git {arguments[0]} failed: {errors.decode(errors='replace').strip()}")
        if len(output) > MAX_VALUE_BYTES:
            raise too_large("diff")
        return output.decode(errors="replace")
