"""Makes text from models, tools and exceptions fit for protobuf and for messages."""

import re
from collections.abc import Iterable

from sojourn.text import MIN_SECRET_LENGTH as MIN_SECRET_LENGTH
from sojourn.text import describe as describe
from sojourn.text import shorten as shorten
from sojourn.text import ungroup as ungroup
from sojourn.text import valid as valid

_GAP = "\n[The middle is left out.]\n"


def start_and_end(text: str, limit: int) -> str:
    """Leaves out the middle of a long text, since a conclusion tends to come last."""
    if len(text) <= limit:
        return text
    half = (limit - len(_GAP)) // 2
    return text[:half] + _GAP + text[-half:]


def quoted(text: str) -> str:
    """A client's text, made safe to put in a message."""
    return repr(shorten(text, 100))


def exact(text: str) -> str:
    """Returns one line that hides nothing, by spelling out invisible and bidi characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """A short one, such as a local server's dummy key, is hidden only where it is a whole word."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        if len(secret) < MIN_SECRET_LENGTH and secret.isalnum():
            text = re.sub(rf"\b{secret}\b", "[secret]", text)
        else:
            text = text.replace(secret, "[secret]")
    return text
