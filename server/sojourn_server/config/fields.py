"""What the config's sections share."""

import re
from typing import Annotated, Any

import msgspec

DURATION = "duration"
"""Marks a number of seconds that may also be written with units."""
Seconds = Annotated[float, msgspec.Meta(gt=0, le=10 * 365 * 86400), DURATION]
SecondsOrZero = Annotated[float, msgspec.Meta(ge=0, le=10 * 365 * 86400), DURATION]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]

# A file names a function as "module:name". A config built in code may hold the function itself.
Function = Any

TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
SECRET_NAME = r"\A[A-Za-z0-9_.-]{1,64}\Z"
MAX_SECRETS = 16
# These names belong to the tools that Sojourn itself offers.
RESERVED_NAMES = frozenset(
    {"read_result", "load_skill", "remember", "recall", "forget", "stop_loop", "handoff"}
)
# An agent opts in to this tool by name. A section of the config may take the name for its own.
ASK_USER_NAME = "ask_user"
_Tenant = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the config. Raise ValueError from __post_init__ to refuse a value."""


class Bindable(Section, frozen=True, kw_only=True):
    """A section that can be kept to some tenants. To all others it does not exist."""

    tenants: Annotated[tuple[_Tenant, ...], msgspec.Meta(min_length=1)] | None = None

    def serves(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants
