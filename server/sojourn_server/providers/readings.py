"""Turns what a provider returned into what the journal can hold. Anything unclear raises."""

import json
from typing import Any, NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.providers.base import CheckProvider, Provider
from sojourn_server.providers.results import (
    Absent,
    Ask,
    Fail,
    Pass,
    Record,
    Trouble,
    Unavailable,
    Value,
)
from sojourn_server.text import shorten, valid

MAX_PIN_BYTES = 64 * 1024
MAX_RECORD_BYTES = 16 * 1024
MAX_VALUE_BYTES = 4 * 1024 * 1024
MAX_FEEDBACK_CHARACTERS = 16_000
MAX_DETAIL_CHARACTERS = 2000
MAX_REQUIRED = 64


class Judged(NamedTuple):
    # ALLOW passes the answer, BLOCK fails it, and REVIEW asks a person.
    verdict: pb.Verdict.ValueType
    reason: str
    usage: pb.Usage


def pinned(name: str, provider: Provider, made: object) -> pb.Pin:
    pin_json = as_json("pin", made, MAX_PIN_BYTES)
    pin = schemas.parse(pin_json)
    if not provider.accepts(pin):
        raise Trouble("it does not accept its own pin")
    names = provider.requires(pin) if isinstance(provider, CheckProvider) else ()
    if isinstance(names, str) or len(names) > MAX_REQUIRED:
        raise Trouble(f"`requires` must return a list of up to {MAX_REQUIRED} names")
    return pb.Pin(provider=name, pin_json=pin_json, requires=dict.fromkeys(names))


def recorded(name: str, result: object) -> pb.CheckRecord | None:
    """Any other result is ignored, as it was for the checks of release 0.1.0."""
    if not isinstance(result, Record):
        return None
    return pb.CheckRecord(check=name, value_json=as_json("record", result.value, MAX_RECORD_BYTES))


def judged(result: object) -> Judged:
    usage = _usage(result)
    match result:
        case Pass() | True:
            return Judged(pb.VERDICT_ALLOW, "", usage)
        case Fail() | False:
            feedback = result.feedback if isinstance(result, Fail) else ""
            feedback = bounded(feedback, MAX_FEEDBACK_CHARACTERS) or "no reason was given"
            return Judged(pb.VERDICT_BLOCK, feedback, usage)
        case Ask():
            return Judged(pb.VERDICT_REVIEW, bounded(result.question), usage)
    raise _no_answer(result, "Pass, Fail, Ask or a bool")


def found(name: str, result: object) -> tuple[str | None, pb.Citation]:
    match result:
        case Value():
            detail, immutable = bounded(result.detail), bool(result.immutable)
            citation = pb.Citation(provider=name, detail=detail, immutable=immutable)
            return as_json("value", result.value, MAX_VALUE_BYTES), citation
        case Absent():
            return None, pb.Citation(provider=name, detail=bounded(result.detail), absent=True)
    raise _no_answer(result, "Value, Absent or Unavailable")


def _no_answer(result: object, wanted: str) -> Trouble:
    if isinstance(result, Unavailable):
        return Trouble(result.reason, _usage(result))
    return Trouble(f"it returned {type(result).__name__}, not {wanted}")


def _usage(result: object) -> pb.Usage:
    usage = pb.Usage()
    if isinstance(result, Pass | Fail | Unavailable) and result.usage is not None:
        usage.CopyFrom(result.usage)
    return usage


def bounded(text: object, limit: int = MAX_DETAIL_CHARACTERS) -> str:
    return shorten(valid(str(text)), limit)


def as_json(what: str, value: Any, limit: int) -> str:
    try:
        # Unlike msgspec's encoder, this one refuses NaN, and does not write it as null.
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=msgspec.to_builtins)
        size = len(text.encode())
        schemas.parse(text)
    except UnicodeEncodeError:
        raise Trouble(f"its {what} is not JSON: it holds a lone surrogate") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise Trouble(f"its {what} is not JSON: {error}") from None
    if size > limit:
        raise too_large(what, limit)
    return text


def too_large(what: str, limit: int = MAX_VALUE_BYTES) -> Trouble:
    return Trouble(f"its {what} is larger than {limit // 1024:,} KiB")
