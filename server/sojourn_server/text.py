"""Makes text from models, tools and exceptions fit for protobuf and for messages."""

import unicodedata


def valid(text: str) -> str:
    """Joins surrogate pairs and replaces lone halves, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def folded(text: str) -> str:
    """For matching: letter cases, encodings of an accent and kinds of space come out alike."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def describe(error: BaseException) -> str:
    """One bounded line about an exception from someone else's code."""
    return shorten(valid(f"{type(error).__name__}: {error}".removesuffix(": ")), 2000)
