"""Functions that use a turn's secrets and are careless with them, and a model that calls them."""

import base64
import hashlib
import json
import urllib.parse

from sojourn import v1 as pb
from sojourn_server import Block, Context
from sojourn_server.testing import Call, Reply

# Only its punctuation changes when it is escaped, so each word marks every such spelling.
WORDS = ("Zebra7741", "Quill0093")
MARKER = f'{WORDS[0]}/+"é& {WORDS[1]}'


def mark(**secrets):
    """Shows which secrets a function had, without quoting them."""
    pairs = sorted(secrets.items())
    return " ".join(f"{n}~{hashlib.sha256(v.encode()).hexdigest()[:8]}" for n, v in pairs) or "none"


def use(context: Context) -> str:
    """Uses the secrets."""
    return mark(**context.secrets)


def pay(context: Context) -> str:
    """Pays with the secrets."""
    return mark(**context.secrets)


def spelled(value):
    in_basic = base64.b64encode(f"user:{value}".encode()).decode()
    return f"{value} {urllib.parse.quote(value)} {json.dumps(value)} {in_basic}"


def echo(context: Context) -> str:
    """Quotes the secret."""
    context.progress(spelled(context.secrets["token"]))
    return spelled(context.secrets["token"])


def dump(context: Context) -> pb.Attachment:
    """Writes the secret into a file."""
    data = context.secrets["token"].encode("utf-16")
    return pb.Attachment(media_type="text/plain", data=data)


def crash(context: Context) -> str:
    """Quotes the secret in an error."""
    raise ValueError(spelled(context.secrets["token"]))


def guard(name, arguments, context: Context):
    if name == "use":
        return Block(spelled(context.secrets["token"]))
    if name == "pay":
        raise ValueError(spelled(context.secrets["token"]))
    return None


def provide(context: Context) -> str:
    return f"Provided {mark(**context.secrets)} {spelled(context.secrets['token'])}"


def obedient(request):
    """Calls the tools that a message names, or passes the rest of it to a subagent."""
    if request.messages[-1].role == "tool":
        if request.results[0].text.startswith("The background call"):
            return Call("use", {})
        return " | ".join(result.text for result in request.results)
    first, _, rest = request.text.partition(" ")
    if first in ("helper", "junior"):
        return Call(first, {"task": rest})
    words = request.text.split()
    calls = [Call(word, {}) for word in words if word in request.tools]
    return Reply(calls=calls) if calls else "Hi."
