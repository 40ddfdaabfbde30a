"""What a config section takes from the environment, and keeps out of whatever comes back."""

import copy
import os
import re
from collections import deque
from collections.abc import Iterable
from typing import Self

from sojourn.text import spellings
from sojourn_server.config.bindings import Check, Evidence
from sojourn_server.config.providers import HEADER_VALUE
from sojourn_server.config.tools import McpServer
from sojourn_server.config.workflows import Step
from sojourn_server.text import MIN_SECRET_LENGTH, without_secrets

_TOKENS_KEPT = 8
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Secrets:
    """The secrets of one section. Reading one may raise ValueError, which repeats no value."""

    def __init__(self) -> None:
        self._hidden: set[str] = set()
        self._tokens: deque[str] = deque(maxlen=_TOKENS_KEPT)

    def env(self, section: Check | McpServer | Step) -> dict[str, str]:
        return section.env | {name: self.read(ours) for name, ours in section.env_from.items()}

    def headers(self, section: Evidence | McpServer) -> dict[str, str]:
        """Returns the headers with lower-case names, so that each has only one value."""
        given = [*section.headers.items()] if isinstance(section.headers, dict) else []
        given += ((name, self.read(ours)) for name, ours in section.headers_from.items())
        if section.token_env:
            given.append(("Authorization", f"Bearer {self.read(section.token_env)}"))
        for name, value in given:
            if not (HEADER_NAME.fullmatch(name) and HEADER_VALUE.fullmatch(value)):
                raise ValueError(f"the header {name!r} is not one line of ASCII")
        return {name.lower(): value for name, value in given}

    def hide(self, text: str) -> str:
        return without_secrets(text, (*self._hidden, *self._tokens))

    def and_also(self, values: Iterable[str]) -> Self:
        """A copy that hides these values too, and shares the tokens."""
        more = copy.copy(self)
        more._hidden = self._hidden.union(values)  # noqa: SLF001
        return more

    def add_token(self, token: str) -> None:
        """Hides a token that will be replaced. Only the latest few are remembered."""
        if token not in self._tokens:
            self._tokens.append(token)

    def read(self, variable: str) -> str:
        if not (value := os.environ.get(variable, "").strip()):
            raise ValueError(f"the environment variable {variable} is not set")
        # A program may echo a token without its "Bearer", or log a key line by line.
        pieces = {*spellings([value]), *value.split()} - {"Bearer"}
        self._hidden |= {piece for piece in pieces if len(piece) >= MIN_SECRET_LENGTH}
        return value
