"""How one config differs from another, and which differences a running server cannot take up."""

import copy

from msgspec.structs import force_setattr

from sojourn_server.config import faults
from sojourn_server.config.settings import Config
from sojourn_server.config.telemetry import retention_seconds

FIXED_AT_START = (
    *("listen", "http", "advertise", "announce", "store", "lease", "lifespan"),
    *("scheduler", "recover", "send_webhooks", "retention", "telemetry"),
)
"""A reload takes up every other key."""


def for_running_server(wanted: Config, running: Config) -> tuple[Config, list[str]]:
    """The config that the server can follow, and the keys in which that is not the wanted one."""
    kept = [key for key in FIXED_AT_START if _meaning(wanted, key) != _meaning(running, key)]
    # gRPC settles these two questions when it opens the port.
    if _tls_mode(wanted) != _tls_mode(running):
        kept.append("tls")
    # A new Config would be checked again.
    config = copy.copy(wanted)
    for key in kept:
        force_setattr(config, key, getattr(running, key))
    if config.folder != running.folder and "store" in kept:
        force_setattr(config, "store", _meaning(running, "store"))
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
        elif _meaning(old, key) != _meaning(new, key):
            found.append(key)
    return found


def _meaning(config: Config, key: str) -> object:
    """Two keys can mean the same in other words, and a path can mean another in the same words."""
    if key == "retention" and config.retention is not None:
        return retention_seconds(config.retention)
    if key == "store" and "://" not in config.store:
        return str(config.path(config.store))
    return getattr(config, key)


def _tls_mode(config: Config) -> tuple[bool, bool]:
    return bool(config.tls), bool(config.tls and config.tls.client_ca)


def _has_tokens(config: Config) -> bool:
    return bool(config.tokens or config.jwt)
