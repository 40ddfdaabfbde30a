"""What an object holds, and which of that is secret.

The name of an attribute or a field marks a secret, whatever kind of class has it. A key does not,
since whoever builds a dict has chosen what it shows.
"""

import collections
import contextlib
import enum
import functools
import inspect
import itertools
import sys
import types
from collections import abc
from collections.abc import Callable
from typing import Any

from sojourn.text import (
    HIDDEN,
    describe,
    names_a_secret,
    secrets_in,
    without_passwords,
    without_values,
)

_MAX_SEARCHED = 2000
_MAX_NEARBY = 50
_MAX_OF_ONE = 200
_PROPERTIES = (property, functools.cached_property)
_DESCRIPTORS = (*_PROPERTIES, types.MemberDescriptorType, types.GetSetDescriptorType)
_CONTAINERS = (
    *(list, tuple, dict, set, frozenset),
    *(collections.deque, collections.UserList, collections.UserDict),
)
_NOT_STATE = (type, types.ModuleType, str, bytes, int, float, types.NoneType)
_remembered: Callable[[Any], Callable[..., tuple[str, ...]]] = functools.lru_cache(maxsize=1024)


def guarded(name: str, value: Any) -> Any:
    """An attribute's value as a model may see it."""
    if isinstance(value, str | bytes) and value and names_a_secret(name):
        # A signature is a secret in a request, but as a field it is a mail's or a function's.
        return value if name.lower().endswith("signature") else HIDDEN
    if isinstance(value, str) and name.lower().endswith(("url", "uri", "dsn")):
        return without_passwords(value)
    return value


def guarded_dump(value: Any, dump: Any) -> Any:
    """Applies the rules for fields and enums to what Pydantic or protobuf has made of a value."""
    if isinstance(value, enum.Enum):
        return value if dump == value.value else dump
    if getattr(type(value), "__pydantic_root_model__", False):
        return guarded_dump(value.root, dump)
    if type(dump) not in (list, dict):
        return dump
    if type(dump) is dict and not isinstance(value, abc.Mapping):
        fields = getattr(type(value), "model_fields", {})
        names = {field.serialization_alias: name for name, field in fields.items()}
        for key, item in dump.items():
            name = names.get(key, str(key))
            dump[key] = guarded(name, guarded_dump(getattr(value, name, None), item))
    elif isinstance(value, abc.Collection) and len(value) == len(dump):
        items = value.values() if isinstance(value, abc.Mapping) else value
        places = list(dump) if type(dump) is dict else range(len(dump))
        for place, item in zip(places, items, strict=True):
            dump[place] = guarded_dump(item, dump[place])
    return dump


def held_secrets(roots: abc.Mapping[str, Any], most: int = _MAX_SEARCHED) -> list[str]:
    """The secrets among these values, and among what they hold, nearest first."""
    queue = list(roots.items())
    for index, (name, value) in enumerate(queue):
        if (room := most - len(queue)) <= 0:
            break
        kind = type(value)
        if issubclass(kind, _NOT_STATE):
            continue
        with contextlib.suppress(Exception):  # Another thread may be changing it.
            if hasattr(kind, "get_secret_value"):
                queue[index] = ("secret", value.get_secret_value())
                continue
            held = value if issubclass(kind, dict) else _constants(kind) | stored(value)
            # One large table must not use up the search.
            pairs = itertools.islice(held.items(), min(room, _MAX_OF_ONE))
            queue += [(key if type(key) is str else name, item) for key, item in pairs]
    texts = ({name: value} for name, value in queue if type(value) is str)
    return [secret for each in texts for secret in secrets_in(each)]


def stored(value: Any) -> dict[str, Any]:
    """An object's own attributes and slots, private ones included. No property is run."""
    found = dict(getattr(value, "__dict__", ()))
    for name in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            found[name] = getattr(value, name)
    return {name: each for name, each in found.items() if type(name) is str}


def public_names(value: Any) -> list[str]:
    """An ORM's descriptors may query its database, so they count only where nothing else does."""
    own = _public(getattr(value, "__dict__", ()))
    counts = _is_descriptor if own else _is_any_descriptor
    return list(dict.fromkeys([*own, *_members(type(value), counts)]))


def unshown_names(value: Any, shown: abc.Container[str]) -> list[str]:
    """The private attributes that hold something, and have no public twin."""
    return [
        name
        for name, each in stored(value).items()
        if name.startswith("_") and not name.endswith("__")
        if each is not None
        and not callable(each)
        and name.rpartition("__")[2].lstrip("_") not in shown
    ]


def added_names(container: Any) -> list[str]:
    """The attributes that a list, a mapping or an iterator has beside its items."""
    kind = type(container)
    if _is_standard(kind):
        return []
    held = stored(container)
    if isinstance(container, abc.Iterator):  # Its other attributes are its machinery.
        return [name for name in _public(held) if isinstance(held[name], str | int | float)]
    names = [name for name in _public(held) if not _is_storage(held[name], container)]
    if isinstance(container, _CONTAINERS):
        names += _members(kind, _is_property, standard=False)
    keys = container if isinstance(container, abc.Mapping) else ()
    return [name for name in dict.fromkeys(names) if name not in keys]


def own_text(value: Any) -> str | None:
    """What its class has chosen to say of it, without the secrets that it holds."""
    kind: Any = type(value)
    try:
        if kind.__str__ is object.__str__ or (text := str(value)) == repr(value):
            return None
    except Exception as error:
        return f"[Left out: its text, since reading it raised {describe(error)}]"
    return without_passwords(without_values(text, held_secrets({"": value}, _MAX_NEARBY)))


def is_only_text(value: Any) -> bool:
    """A value such as an address or a URL keeps its state private, and its text is all of it."""
    kind = type(value)
    if _public(stored(value)) or isinstance(value, abc.Collection):
        return False
    if _is_standard(kind) or hasattr(kind, "__get_pydantic_core_schema__"):
        return True
    with contextlib.suppress(Exception):
        if value == str(value):
            return True
    return not _members(kind, _is_property)


def _is_storage(held: Any, container: Any) -> bool:
    """Whether this attribute is where the container keeps the items that it gives."""
    if type(held) not in (list, tuple, dict, set) or len(held) != len(container):
        return False
    if isinstance(container, abc.Mapping):
        return type(held) is dict and all(k in container and container[k] is held[k] for k in held)
    return type(held) is not dict and all(a is b for a, b in zip(held, container, strict=False))


def _public(names: abc.Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("_")]


def _is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


def _is_property(member: object) -> bool:
    return isinstance(member, _PROPERTIES)


def _is_descriptor(member: object) -> bool:
    return isinstance(member, _DESCRIPTORS)


def _is_any_descriptor(member: object) -> bool:
    return _is_property(member) or inspect.isdatadescriptor(member)


@_remembered
def _members(kind: type, counts: Callable[[Any], bool], standard: bool = True) -> tuple[str, ...]:
    """The public members of a class that count, in the order of their definition."""
    bases = (base for base in reversed(kind.__mro__) if standard or not _is_standard(base))
    members = {name: each for base in bases for name, each in vars(base).items()}
    return tuple(name for name in _public(members) if counts(members[name]))


@_remembered
def _slots(kind: type) -> tuple[str, ...]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).items())
    return tuple(name for name, each in members if isinstance(each, types.MemberDescriptorType))


def _constants(kind: type) -> dict[str, str]:
    members = (member for base in reversed(kind.__mro__) for member in vars(base).items())
    return {name: each for name, each in members if type(each) is str and name[:2] != "__"}
