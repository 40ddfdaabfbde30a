"""Makes text from models, tools and exceptions fit for protobuf and for messages."""

import re
from collections.abc import Iterable

MIN_SECRET_LENGTH = 6  # Anything shorter also occurs in ordinary text.
_GAP = "\n[The middle is left out.]\n"


def valid(text: str) -> str:
    """Joins surrogate pairs and replaces lone halves, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def start_and_end(text: str, limit: int) -> str:
    """Leaves out the middle of a long text, since a conclusion tends to come last."""
    if len(text) <= limit:
        return text
    half = (limit - len(_GAP)) // 2
    return text[:half] + _GAP + text[-half:]


def quoted(text: str) -> str:
    """A client's text, made safe to put in a message."""
    return repr(shorten(text, 100))


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """A short one, such as a local server's dummy key, is hidden only where it is a whole word."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        if len(secret) < MIN_SECRET_LENGTH and secret.isalnum():
            text = re.sub(rf"\b{secret}\b", "[secret]", text)
        else:
            text = text.replace(secret, "[secret]")
    return text


def ungroup(error: BaseException) -> BaseException:
    """The first exception in a group, whose own message says nothing."""
    return ungroup(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def describe(error: BaseException) -> str:
    """A bounded account of an exception from someone else's code."""
    error = ungroup(error)
    try:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # Its __str__ is their code too.
        text = type(error).__name__
    return shorten(valid(text), 2000)
