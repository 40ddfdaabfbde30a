"""Builds the config: arguments beat SOJOURN_* variables, which beat the file."""

import contextlib
import functools
import os
import pkgutil
import re
import sys
import tomllib
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from sojourn.durations import seconds_in
from sojourn_server.config import faults, files, instructions, tenancy
from sojourn_server.config.agents import DEFAULT_MODEL, provider_of
from sojourn_server.config.durations import is_duration, with_seconds
from sojourn_server.config.fields import Function, Section
from sojourn_server.config.mistakes import explain
from sojourn_server.config.settings import Config
from sojourn_server.config.vendors import with_built_in
from sojourn_server.errors import StartupError
from sojourn_server.text import describe

DEFAULT_FILE = Path("sojourn.toml")
_TYPES = typing.get_type_hints(Config, include_extras=True)


@functools.cache
def _named_sections(kind: type) -> dict[str, type]:
    """Maps each key of a section that holds named sections to the type of those sections."""
    found = {}
    for key, hint in typing.get_type_hints(kind).items():
        member = typing.get_args(hint)[-1] if typing.get_origin(hint) is dict else None
        if isinstance(member, type) and issubclass(member, Section):
            found[key] = member
    return found


_TABLES = _named_sections(Config)
# Without one of these sections, even what does not name it would seem to be at fault.
_FOUNDATIONS = ("providers", "tokens")

Source = str | os.PathLike[str] | Mapping[str, Any]


def load(source: Source | None = None, **overrides: Any) -> Config:
    """Reads a TOML file, or a mapping of the same shape. Overrides that are None are unset.

    With no source, the file is $SOJOURN_CONFIG, or sojourn.toml if there is one. Besides the
    config's own keys, `model` sets the model of the default agent and of agents that name none.
    ConfigRefused names every fault. A caller that collects them gets the config without those keys.
    """
    with contextlib.nullcontext() if faults.are_collected() else faults.all_named():
        return _read(source, overrides)


def _read(source: Source | None, overrides: Mapping[str, Any]) -> Config:
    given = _environment() | {key: value for key, value in overrides.items() if value is not None}
    if source is None:
        source = default_source()
    origin = "config" if isinstance(source, Mapping) else str(source)
    try:
        with faults.placed_in(origin):
            if isinstance(source, Mapping):
                return _build({"folder": str(Path.cwd()), **source}, given)
            path = files.noted(Path(source).absolute())
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            if "folder" in table:
                faults.report("unknown key `folder`")
            return _build(table | {"folder": str(path.parent)}, given)
    except OSError as error:
        raise StartupError(f"cannot read {origin}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{origin} is not UTF-8 text: save it as UTF-8") from None
    except ValueError as error:
        raise StartupError(f"{origin}: {error}") from None


def default_source() -> Source:
    return os.environ.get("SOJOURN_CONFIG") or (DEFAULT_FILE if DEFAULT_FILE.exists() else {})


def imported(named: Function, folder: str, place: str) -> Any:
    """Imports a "module:name" from the config's folder. `place` names the key, for errors."""
    if not isinstance(named, str):
        return named
    if folder not in sys.path:
        sys.path.insert(0, folder)
    module = named.partition(":")[0]
    try:
        return pkgutil.resolve_name(named)
    except (Exception, SystemExit) as error:
        cause = describe(error)
        if files.is_outdated(module):
            cause = "its module has been edited since it was imported, which needs a restart"
        raise StartupError(f"{place}: cannot import {named!r}: {cause}") from error
    finally:
        files.note_module(module, folder)


def resolve(function: Function, folder: str, place: str) -> Callable[..., Any]:
    function = imported(function, folder, place)
    if not callable(function):
        raise StartupError(f'{place} must name a function, as in "module:function"')
    return typing.cast(Callable[..., Any], function)


def _environment() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, kind in (_TYPES | {"model": str}).items():
        variable = f"SOJOURN_{name.upper()}"
        if name not in (*_TABLES, "folder") and (value := os.environ.get(variable)):
            try:
                plain = seconds_in("it", value) if is_duration(kind) else value
                settings[name] = msgspec.convert(plain, kind, strict=False)
            except ValueError as error:
                faults.report(f"{variable}: {error}")
    return settings


def _build(table: dict[str, Any], given: dict[str, Any]) -> Config:
    if "store" in given and "://" not in str(given["store"]):
        # This path was typed in a shell, so it is relative to the shell's folder, not the config's.
        given["store"] = str(Path(given["store"]).expanduser().absolute())
    model = given.pop("model", None)
    sections = {name: _tables(name, table, given) for name in _TABLES}
    sections["providers"] = with_built_in(sections["providers"])
    for name, provider in sections["providers"].items():
        if "folder" in provider:
            faults.report(f"providers.{name}: unknown key `folder`")
        provider["folder"] = table["folder"]
    if model and provider_of(model) not in sections["providers"]:
        known = ", ".join(sorted(sections["providers"]))
        raise StartupError(
            f"the model {model!r} names no provider: write PROVIDER:MODEL with one of {known}"
        )
    # Where there are only named agents, a request that names none must not reach the demo model.
    if model or not sections["agents"]:
        sections["agents"].setdefault("default", {})
    default = sections["agents"].get("default", {})
    default["model"] = model or default.get("model", DEFAULT_MODEL)
    for name, agent in sections["agents"].items():
        if agent.pop("hosted_tools", None) is not None:
            faults.report(f"agents.{name}: unknown key `hosted_tools`: they go in `extra_body`")
        agent.setdefault("model", default["model"])
        with faults.apart():
            instructions.take_from_file(f"agents.{name}", agent, table["folder"])
    config: Config = _convert([], table | given | sections, Config)
    with faults.apart():
        tenancy.check(config)
    return config


def _tables(kind: str, *layers: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Merges the [kind.NAME] tables of every layer, key by key."""
    merged: dict[str, dict[str, Any]] = {}
    for layer in layers:
        found = layer.get(kind, {})
        if not isinstance(found, Mapping) or not all(
            isinstance(t, Mapping) for t in found.values()
        ):
            raise ValueError(f"{kind} must hold named tables, as in [{kind}.NAME]")
        for name, table in found.items():
            merged.setdefault(name, {}).update(table)
    return merged


def _convert(place: list[str], table: Any, kind: type) -> Any:
    """Converts named sections one by one, since msgspec's errors leave their names out."""
    table = with_seconds(table, kind)
    is_usable = True
    for key, member in _named_sections(kind).items():
        if isinstance(table, Mapping) and isinstance(named := table.get(key), Mapping):
            converted = {}
            for name in named:
                with contextlib.suppress(faults.Unusable):
                    converted[name] = _convert([*place, key, name], named[name], member)
            for name in named.keys() - converted.keys():
                faults.leave_out(name)
                is_usable &= bool(converted) if key == "steps" else key not in _FOUNDATIONS
            table = {**table, key: converted}
    if not is_usable:
        raise faults.Unusable
    return _convert_keys(f"{'.'.join(place)}: " if place else "", table, kind)


def _convert_keys(prefix: str, table: Any, kind: type) -> Any:
    """It reports each faulty key, leaves that out and tries again."""
    left_out: list[str] = []
    while True:
        try:
            return msgspec.convert(table, kind)
        except msgspec.ValidationError as error:
            if not any(_follows_from(error, key, kind) for key in left_out):
                problem = explain(error, kind)
                if entry := faults.faulty_entry(error, table, kind):
                    problem = problem.replace("[...]", f".{entry[1]}", 1)
                faults.report(prefix + problem)
            key, table = faults.without_culprit(error, table, kind)
            left_out.append(key)


def _follows_from(error: msgspec.ValidationError, left_out: str, kind: type) -> bool:
    """Whether a section complains only because this faulty key has been taken out of it."""
    if f"missing required field `{left_out}`" in str(error):
        return True
    if left_out not in getattr(kind, "__struct_fields__", ()):
        return False
    lacks = rf"\b(either|one of|goes with|needs|missing key)\b.*\b{left_out}\b"
    return re.search(lacks, str(error)) is not None
