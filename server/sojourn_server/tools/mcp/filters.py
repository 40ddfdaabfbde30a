"""Applies a section's `include` and `exclude` to a server's tools."""

import difflib
from collections.abc import Mapping
from fnmatch import fnmatchcase

from sojourn_server.config.tools import McpServer
from sojourn_server.text import quoted


class Filters:
    def __init__(self, section: McpServer, names: Mapping[str, str]) -> None:
        """`names` maps the server's own name for each tool to the model's."""
        self._names = names
        self.problems: list[str] = []
        self.included = self._matching("include", section.include)
        self.excluded = self._matching("exclude", section.exclude)

    def _matching(self, key: str, patterns: tuple[str, ...]) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            # Own names come first, or "git_*" would match every tool of a server named git.
            matches = [own for own in self._names if fnmatchcase(own, pattern)] or [
                own for own, name in self._names.items() if fnmatchcase(name, pattern)
            ]
            if not matches and pattern != "*":
                self.problems.append(
                    f"{key} has {pattern!r}, which matches no tool{self._hint(pattern)}"
                )
            found.update(matches)
        return found

    def _hint(self, pattern: str) -> str:
        near = difflib.get_close_matches(pattern.lower(), [*self._names, *self._names.values()], 1)
        return f" (the nearest is {quoted(near[0])})" if near else ""
