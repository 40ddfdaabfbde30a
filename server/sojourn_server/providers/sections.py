"""Makes the providers that the config describes."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from sojourn_server.config import Config, faults, imported, provider_of
from sojourn_server.errors import StartupError
from sojourn_server.models import Models
from sojourn_server.providers.base import CheckProvider, EvidenceProvider, Provider
from sojourn_server.providers.builtin.command import Command
from sojourn_server.providers.builtin.file import File
from sojourn_server.providers.builtin.functions import CheckFunction, EvidenceFunction
from sojourn_server.providers.builtin.git import GitDiff
from sojourn_server.providers.builtin.judges import Approval, Judge


def build(config: Config, models: Models) -> dict[str, Provider]:
    """Makes the configured providers. Raises StartupError, which names the faulty section."""
    providers = {}
    for kind, found in (("checks", config.checks), ("evidence", config.evidence)):
        for name, section in found.items():
            with faults.apart(), named_in_errors(place := f"{kind}.{name}"):
                if section.python is not None:
                    named = imported(section.python, config.folder, f"{place}.python")
                    providers[name] = adapt(config, name, named)
                elif not section.bind_later:
                    providers[name] = _built_in(config, name, models)
    return providers


@contextlib.contextmanager
def named_in_errors(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise StartupError(f"{place}: {error}") from None


def _built_in(config: Config, name: str, models: Models) -> Provider:
    if check := config.checks.get(name):
        if not check.judge:
            return (Command if check.command else Approval)(config, name)
        if provider_of(check.judge) not in config.providers:
            raise ValueError(f"there is no model provider {provider_of(check.judge)!r}")
        return Judge(config, name, models)
    if config.evidence[name].url:
        # This is imported late because httpx is slow to load.
        from sojourn_server.providers.builtin.http import Http

        return Http(config, name)
    return (File if config.evidence[name].file else GitDiff)(config, name)


def adapt(config: Config, name: str, given: Provider | Callable[..., Any]) -> Provider:
    """Turns a user's object or function into the kind of provider that the config expects."""
    kind: type[Provider] = Provider
    if name in config.checks or name in config.evidence:
        kind = CheckProvider if name in config.checks else EvidenceProvider
    if isinstance(given, kind):
        for method in ("pin", "pin_for", "admit", "check", "acquire"):
            if not inspect.iscoroutinefunction(getattr(given, method, Provider.pin)):
                raise TypeError(f"{type(given).__name__}.{method} must be an `async def`")
        return given
    if kind is Provider:
        raise TypeError(f"with no [checks.{name}] or [evidence.{name}], bind a Provider object")
    if isinstance(given, Provider | type) or not callable(given):
        raise TypeError(f"{name!r} must be a function, or an instance of {kind.__name__}")
    return (CheckFunction if kind is CheckProvider else EvidenceFunction)(config, name, given)
