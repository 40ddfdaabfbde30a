"""Makes text from models, tools and exceptions fit for protobuf and for messages."""


def valid(text: str) -> str:
    """Joins surrogate pairs and replaces lone halves, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def describe(error: BaseException) -> str:
    """One bounded line about an exception from someone else's code."""
    return shorten(valid(f"{type(error).__name__}: {error}".removesuffix(": ")), 2000)
