"""Evidence of what has changed in a working tree since the instance opened."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sojourn_server.config import Config
from sojourn_server.config.commands import varies
from sojourn_server.hooks import Assignment
from sojourn_server.providers.base import EvidenceProvider
from sojourn_server.providers.builtin import documents
from sojourn_server.providers.builtin.configured import Configured
from sojourn_server.providers.builtin.folders import evidence_folder, fixed_folder
from sojourn_server.providers.builtin.processes import Runner
from sojourn_server.providers.readings import MAX_VALUE_BYTES, too_large
from sojourn_server.providers.results import Finding, ProviderRefused, Trouble, Value
from sojourn_server.tools.threads import Threads

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_GIT = ("git", "--literal-pathspecs", "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null")
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--relative")
_NOT_UTF_8 = "[This diff is not exact: bytes that are not UTF-8 are written as \\xNN.]\n"


class GitDiff(Configured, EvidenceProvider):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, name)
        self._config, self._section = config, config.evidence[name]
        self._folder = fixed_folder(config, self._section.git, "git")
        self._runner = Runner(self._folder, MAX_VALUE_BYTES + 1, merge=False)
        self._threads = Threads(name)

    async def pin(self, settings: Mapping[str, Any]) -> str | None:
        """A folder that has a placeholder is not there yet, so it has no commit to pin."""
        try:
            return None if varies(self._section.git) else await self._baseline(self._folder)
        except Trouble as trouble:
            raise ProviderRefused(str(trouble)) from None

    def accepts(self, pin: Any) -> bool:
        if varies(self._section.git):
            return pin is None
        return isinstance(pin, str) and bool(_COMMIT.fullmatch(pin))

    async def acquire(self, pin: Any, assignment: Assignment) -> Finding:
        paths = [documents.fill_path(path, assignment) for path in self._section.paths]
        tree = evidence_folder(self._config, self._section.git, assignment)
        commit = pin or await self._baseline(tree)
        printed = await self._git(tree, "rev-parse", "--git-path", "index")
        index = tree / os.fsdecode(printed.strip())
        # A diff shows new files only once an index lists them. They are added to a copy, so that
        # the user's own index does not change.
        with tempfile.TemporaryDirectory() as scratch:
            copy = f"{scratch}/index"
            with contextlib.suppress(FileNotFoundError):
                await self._threads.run(functools.partial(shutil.copy2, index, copy))
            await self._git(tree, "add", "--intent-to-add", ".", GIT_INDEX_FILE=copy)
            diff = await self._git(tree, *_DIFF, commit, "--", *paths, GIT_INDEX_FILE=copy)
        return Value(_as_text(diff), f"git diff {commit}")

    async def _baseline(self, tree: Path) -> str:
        baseline = self._section.baseline or "HEAD"
        named = "--verify", "--end-of-options", baseline + "^{commit}"
        try:
            return (await self._git(tree, "rev-parse", *named)).decode().strip()
        except Trouble as trouble:
            raise Trouble(f"there is no baseline {baseline!r}: {trouble}") from None

    async def _git(self, tree: Path, *arguments: str, **env: str) -> bytes:
        status, output, errors = await self._runner.run([*_GIT, *arguments], env, cwd=tree)
        if status:
            raise Trouble(f"git {arguments[0]} failed: {errors.decode(errors='replace').strip()}")
        if len(output) > MAX_VALUE_BYTES:
            raise too_large("diff")
        return output


def _as_text(diff: bytes) -> str:
    """One file in another encoding must neither hold up a review nor pass for what it is not."""
    try:
        return diff.decode()
    except UnicodeDecodeError:
        return _NOT_UTF_8 + diff.decode(errors="backslashreplace")
