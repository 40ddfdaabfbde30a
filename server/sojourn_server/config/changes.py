"""How one config differs from another, and which differences a running server cannot take up."""

import copy

from msgspec.structs import force_setattr

from sojourn_server.config import faults
from sojourn_server.config.settings import Config

FIXED_AT_START = (
    *("listen", "advertise", "announce", "store", "lease", "lifespan"),
    *("scheduler", "recover", "retention", "telemetry"),
)
"""A reload takes up every other key."""


def for_running_server(wanted: Config, running: Config) -> tuple[Config, list[str]]:
    """The config that the server can follow, and the keys in which that is not the wanted one."""
    kept = [key for key in FIXED_AT_START if getattr(wanted, key) != getattr(running, key)]
    # gRPC settles these two questions when it opens the port.
    if _tls_mode(wanted) != _tls_mode(running):
        kept.append("tls")
    # A new Config would be checked again.
    config = copy.copy(wanted)
    for key in kept:
        force_setattr(config, key, getattr(running, key))
    opens = _has_tokens(running) and not (_has_tokens(config) or config.allow_unauthenticated)
    # A faulty [jwt] has been left out, and is no second fault.
    if opens and not faults.are_found():
        # A file that is only half written looks like this too.
        faults.report(
            "the config has no tokens and no [jwt] any more, which would open the server to "
            "everyone: restart it, or set allow_unauthenticated = true"
        )
    return config, kept


def differences(old: Config, new: Config) -> list[str]:
    """The keys and the named sections that were added, changed or removed."""
    found = []
    for key in Config.__struct_fields__:
        before, after = getattr(old, key), getattr(new, key)
        if isinstance(before, dict):
            names = sorted(before.keys() | after.keys())
            found += [f"{key}.{name}" for name in names if before.get(name) != after.get(name)]
        elif before != after:
            found.append(key)
    return found


def _tls_mode(config: Config) -> tuple[bool, bool]:
    return bool(config.tls), bool(config.tls and config.tls.client_ca)


def _has_tokens(config: Config) -> bool:
    return bool(config.tokens or config.jwt)
