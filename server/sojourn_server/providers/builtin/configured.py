"""What the built-in providers share: pins that the config vouches for."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sojourn_server.config import Config
from sojourn_server.config.workflows import Workflow
from sojourn_server.core import schemas
from sojourn_server.providers import readings
from sojourn_server.providers.base import Provider
from sojourn_server.providers.results import Trouble


class Configured(Provider):
    """A provider whose pin is its settings. It accepts only pins that the config now gives it.

    Everything else is read from the live section, so no journal can choose a command or a host.
    """

    text_settings: Collection[str] = ()

    def __init__(self, config: Config, name: str) -> None:
        self._pins: list[Any] = [{}]
        for place, settings, *_ in uses_of(config, name):
            try:
                self.check_settings(settings)
                pin_json = readings.as_json("pin", settings, readings.MAX_PIN_BYTES)
            except (TypeError, Trouble) as error:
                raise ValueError(f"{place}.settings.{name}: {error}") from None
            self._pins.append(schemas.parse(pin_json))

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        for key, value in settings.items():
            if key not in self.text_settings:
                raise TypeError(f"there is no setting {key!r}")
            if not isinstance(value, str):
                raise TypeError(f"{key} must be text")

    def accepts(self, pin: Any) -> bool:
        return pin in self._pins


class Use(NamedTuple):
    place: str
    settings: Mapping[str, Any]
    workflow: Workflow
    participant: str


def uses_of(config: Config, name: str) -> Iterator[Use]:
    for title, workflow in config.workflows.items():
        place, steps = f"workflows.{title}", workflow.steps.values()
        sources = (source for step in steps for source in step.sound_sources)
        checks = (config.checks.get(check) for step in steps for check in step.checks)
        is_checked = any(check and name in check.evidence for check in checks)
        if (
            is_checked
            or name in workflow.settings
            or any(s[:2] == ("evidence", name) for s in sources)
        ):
            yield Use(place, workflow.settings.get(name, {}), workflow, "")
        roles = {step.participant for step in steps if name in step.checks}
        roles |= {role for role, given in workflow.participants.items() if name in given.settings}
        for role in sorted(roles):
            where = f"{place}.participants.{role}" if role else place
            yield Use(where, workflow.participant(role).settings.get(name, {}), workflow, role)


def folder(config: Config, key: str, relative: str) -> Path:
    if not (path := config.path(relative)).is_dir():
        raise ValueError(f"{key}: there is no folder {path}")
    return path
