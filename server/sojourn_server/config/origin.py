"""Where a server's config comes from, so that it can be read again."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sojourn_server.config.load import Source, default_source, load
from sojourn_server.config.settings import Config


class Origin:
    def __init__(self, source: Config | Source | None, overrides: Mapping[str, Any]) -> None:
        # The file is chosen once, or one that has been deleted would pass for an empty config.
        self._source = source = default_source() if source is None else source
        self.file = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._overrides = overrides

    def changed_to(self, source: Config | Source | None, overrides: Mapping[str, Any]) -> "Origin":
        """With no source it keeps its file, even if a tool has changed the current folder."""
        source = (self.file or self._source) if source is None else source
        return Origin(source, {**self._overrides, **overrides})

    def read(self) -> Config:
        """Raises StartupError."""
        if isinstance(self._source, Config):
            return self._source
        return load(self._source, **self._overrides)
