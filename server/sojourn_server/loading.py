"""Loads all that a config names, in the same way for a start, a reload and a check."""

from typing import TYPE_CHECKING, NamedTuple

from sojourn_server.access.callers import Callers
from sojourn_server.config import Config, faults
from sojourn_server.config.origin import Origin
from sojourn_server.effects.generation import Generation
from sojourn_server.providers import sections
from sojourn_server.transports import tls

if TYPE_CHECKING:
    from sojourn_server.effects.receiver import Receiver


class Access(NamedTuple):
    callers: Callers
    credentials: tls.Credentials | None


def access(config: Config, earlier: Callers | None = None) -> Access:
    """Call it where faults are collected. What it returns is whole only if it reports none."""
    credentials = None
    with faults.apart():
        credentials = tls.credentials(config)
    return Access(Callers(config, earlier), credentials)


def receivers(config: Config) -> dict[str, "Receiver"]:
    """As `access`. A server that sends nothing needs neither secrets nor an HTTP client."""
    found = {}
    for name in config.webhooks if config.send_webhooks else ():
        from sojourn_server.effects.receiver import Receiver

        with faults.apart():
            found[name] = Receiver(config, name)
    return found


def first_config(origin: Origin) -> Config:
    """Raises ConfigRefused. Only a faulty config has its code loaded, to name those faults too."""
    with faults.all_named():
        config = origin.read()
        if faults.are_found():
            access(config)
            receivers(config)
            (generation := Generation(config, lambda _: None)).load_models()
            sections.build(config, generation.models)
    return config
