"""Builds messages from the schema's descriptors, so that a new field needs no new code here.

A message starts out plausible, from values that real sessions have held. Then one field is
spoiled, so that the bad value gets past the checks of all the others.
"""

import collections
import math
import re

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

_TEXTS = [
    *("", " ", "\0", "a\0b", "\x1b[2J\r\n", "\u202e\ufeff\U0010ffff", "e" + "\u0301" * 300),
    *(
        "²",
        "٣",
        "-1",
        "1/²",
        "/",
        "a/b/c",
        "a/\0",
        "../..",
        ":",
        "scripted:",
        "scripted:\0",
        "%s{}",
    ),
    *("* * * * *", "² * * * *", "*/0 * * * *", "0 0 31 2 *", "9" * 5000 + " * * * *"),
    *("x" * 257, "é" * 5000, "x" * 70_000, "0" * 64, "event-1", "text/plain; charset=\0"),
]
_JSON = [
    *("{", "null", "[]", "{}", "true", "NaN", "1e999", "9" * 5000, '"\\ud800"', '{"a":"\\u0000"}'),
    *("[" * 5000, "[" * 2000 + "]" * 2000, '{"not":' * 300 + "{}" + "}" * 300),
    *('{"type":7}', '{"type":["object"]}', '{"$ref":"#"}', '{"$ref":"#/none"}', '{"pattern":"("}'),
    *('{"type":"object","properties":{"a":false},"required":["a"]}', '{"enum":[]}'),
]
_INT32 = [0, 1, -1, 999_999_999, 10**9, 1_500_000_000, 2**31 - 1, -(2**31)]
_UINT32 = [0, 1, 2, 1000, 2**31, 2**32 - 2, 2**32 - 1]
_FLOATS = [0.0, -0.0, -1.0, 5e-324, 1e38, math.inf, -math.inf, math.nan]
_EXTREMES = {
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_INT32: _INT32,
    Field.CPPTYPE_UINT32: _UINT32,
    Field.CPPTYPE_INT64: [*_INT32, 253_402_300_800, -62_135_596_801, 2**63 - 1, -(2**63)],
    Field.CPPTYPE_UINT64: [*_UINT32, 2**53, 2**63 - 1, 2**63, 2**64 - 1],
    Field.CPPTYPE_FLOAT: _FLOATS,
    Field.CPPTYPE_DOUBLE: _FLOATS,
}
_BYTES = [b"", b"\0", b"\xff" * 33, b"{", b"\x0a\x01a", b"\x89PNG\r\n\x1a\n", bytes(70_000)]


def paths(descriptor, above=()):
    """Every way down to a field. A type that holds itself is entered once."""
    for field in descriptor.fields:
        yield (path := (*above, field))
        if field.message_type and field not in above:
            yield from paths(field.message_type, path)


def fields_set(message):
    """Every field that has a value, at any depth, with its message and that value."""
    for field, value in message.ListFields():
        if _is_map(field):
            entry = field.message_type.fields_by_name
            yield message, field, None
            pairs = [(entry["key"], key) for key in sorted(value)]
            pairs += [(entry["value"], value[key]) for key in sorted(value)]
        else:
            pairs = [(field, item) for item in (value if field.is_repeated else [value])]
        for each, item in pairs:
            yield message, each, item
            if isinstance(item, Message):
                yield from fields_set(item)


def _is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


class Samples:
    """Values that have been seen, under each name by which a field might ask for one."""

    def __init__(self, messages=()):
        self._values = collections.defaultdict(list)
        for message in messages:
            for holder, field, value in fields_set(message):
                if value is None or len(str(value)) > 5000:
                    continue
                # Wait.id is a `wait_id` elsewhere, Loop.number a `loop`, and Step.name a `step`.
                owner = re.sub("(?<=.)(?=[A-Z])", "_", holder.DESCRIPTOR.name).lower()
                names = [field.full_name, field.name, f"{owner}_{field.name}"]
                names += [owner] if field.name in ("number", "name") else []
                for name in names:
                    self._values[name, self._type(field)].append(value)

    @staticmethod
    def _type(field):
        return field.message_type or field.enum_type or field.type

    def of(self, field):
        kind = self._type(field)
        return self._values.get((field.full_name, kind)) or self._values.get((field.name, kind))


class Fuzzer:
    def __init__(self, random, samples):
        self.random = random
        self.samples = samples
        self.nearby = Samples()
        """What the session under test holds now. These values are preferred."""
        self.reached = set()
        """The paths that were spoiled."""

    def fill(self, message):
        """Gives plausible values to some of its fields."""
        for field in message.DESCRIPTOR.fields:
            oneof = field.containing_oneof
            if oneof and message.WhichOneof(oneof.name):
                continue
            if self.random.random() < (0.9 if self._seen(field) else 0.3):
                self.put_plausible(message, field)
        return message

    def put_plausible(self, message, field):
        self._put(message, field, self._plausible)

    def spoil(self, message, path):
        """Puts a bad value at the end of the path, and makes whatever is missing on the way."""
        self.reached.add(path)
        self._spoil(message, path)
        return message

    def _spoil(self, message, path):
        field, *rest = path
        value = getattr(message, field.name)
        if _is_map(field):
            key_field, value_field = field.message_type.fields
            bad_key = rest[:1] != [value_field]
            key = self._extreme(key_field) if bad_key else min(value, default="key")
            if value_field.message_type:
                entry = value[key]
                if rest[1:]:
                    self._spoil(entry, rest[1:])
            else:
                value[key] = self._extreme(value_field)
        elif rest:
            if not (len(value) if field.is_repeated else message.HasField(field.name)):
                self.put_plausible(message, field)
            value = getattr(message, field.name)
            self._spoil(self.random.choice(value) if field.is_repeated else value, rest)
        elif field.is_repeated and self.random.random() < 0.3:
            for _ in range(self.random.choice([2, 101, 257])):
                self.put_plausible(message, field)
        else:
            message.ClearField(field.name)
            if not field.message_type or self.random.random() < 0.7:
                self._put(message, field, self._extreme)

    def _put(self, message, field, make):
        target = getattr(message, field.name)
        if _is_map(field):
            key, value = map(make, field.message_type.fields)
            if isinstance(value, Message):
                target[key].CopyFrom(value)
            else:
                target[key] = value
        elif field.is_repeated:
            target.append(make(field))
        elif field.message_type:
            target.SetInParent()
            target.MergeFrom(make(field))
        else:
            setattr(message, field.name, make(field))

    def _seen(self, field):
        return self.nearby.of(field) or self.samples.of(field)

    def _plausible(self, field):
        seen = self._seen(field)
        if field.message_type:
            # A message that names a part of the session is built anew, to name this session's.
            names_a_part = any(
                self.nearby.of(each) and each.name in ("wait_id", "loop", "step")
                for each in field.message_type.fields
            )
            if seen and not names_a_part and self.random.random() < 0.9:
                return self.random.choice(seen)
            return self.fill(_new(field))
        if seen:
            return self.random.choice(seen)
        if field.enum_type:
            return self.random.choice(field.enum_type.values).number
        if field.type == Field.TYPE_STRING:
            return "{}" if field.name.endswith("_json") else "plain"
        return b"plain" if field.type == Field.TYPE_BYTES else 1

    def _extreme(self, field):
        if field.message_type:
            return _new(field)
        if field.enum_type:
            return self.random.choice([*field.enum_type.values_by_number, -1, 99, 2**31 - 1])
        if field.type == Field.TYPE_STRING:
            as_json = self.random.random() < (0.8 if field.name.endswith("_json") else 0.1)
            return self.random.choice(_JSON if as_json else _TEXTS)
        choices = _BYTES if field.type == Field.TYPE_BYTES else _EXTREMES[field.cpp_type]
        return self.random.choice(choices)


def _new(field):
    return GetMessageClass(field.message_type)()
