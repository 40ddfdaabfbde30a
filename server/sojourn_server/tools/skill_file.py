"""Reads a SKILL.md as leniently as other clients do, since few of its authors think in YAML."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from sojourn_server.text import shorten, valid

MAX_SKILL_BYTES = 2**20
MAX_FRONT_MATTER_CHARS = 2**16
MAX_NAME_CHARS = 256
MAX_DESCRIPTION_CHARS = 4096

_FRONT_MATTER = re.compile(r"\s*-{3,}[ \t]*(?=\n)(.*?)\n-{3,}[ \t]*(?:\n|\Z)", re.DOTALL)
_KEY = re.compile(r"^([\w-]+)[ \t]*:(?!//)", re.MULTILINE)
_COMMENT_LINE = re.compile(r"^#.*", re.MULTILINE)
# A quoted text, a block or an alias is YAML's syntax. Anything else is the author's own words.
_MEANT_AS_YAML = re.compile(r"""\s*(["']|[|>][\d+-]*\s*(#.*)?\n|\*[\w-]+\s*\Z)""")
_NO = ("", "false", "no", "off", "0", "null", "~")


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    body: str
    for_model: bool = True
    """Whether the model may choose it. Otherwise only a turn's options can."""


def read_skill(file: Path) -> Skill:
    """Raises ValueError or OSError for a file from which no skill can be made."""
    if not file.is_file():
        raise ValueError("it is not a plain file, nor a link to one")
    if file.stat().st_size > MAX_SKILL_BYTES:
        raise ValueError(f"it is over {MAX_SKILL_BYTES // 2**20} MiB; move detail to other files")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    if not (match := _FRONT_MATTER.match(text)):
        raise ValueError("it must begin with `name` and `description` between two lines of ---")
    if len(match[1]) > MAX_FRONT_MATTER_CHARS:
        raise ValueError(f"its front matter is over {MAX_FRONT_MATTER_CHARS} characters")
    fields = _fields(match[1])
    name = fields.get("name") or valid(file.parent.name)
    description = shorten(fields.get("description", ""), MAX_DESCRIPTION_CHARS)
    for_model = fields.get("disable-model-invocation", "").lower() in _NO
    if len(name) > MAX_NAME_CHARS:
        raise ValueError(f"its name is over {MAX_NAME_CHARS} characters")
    if for_model and not description:
        raise ValueError("it needs a `description`, by which the model can choose it")
    return Skill(name, description, text[match.end() :].strip(), for_model)


def _fields(front_matter: str) -> dict[str, str]:
    """Returns the keys that hold text, each with its text on one line."""
    # Text that was pasted from a web page often holds no-break spaces.
    front_matter = textwrap.dedent(front_matter.replace("\N{NO-BREAK SPACE}", " "))
    whole = _as_yaml(front_matter)
    fields = dict(whole)
    _, *pieces = _KEY.split(front_matter)
    for written, value in zip(pieces[::2], pieces[1::2], strict=True):
        key, words = _plain_key(written), _COMMENT_LINE.sub("", value)
        if key == "description" and not _MEANT_AS_YAML.match(value):
            # YAML would refuse a colon here, and end the text at a # without a word.
            fields[key] = words
        elif not whole:
            # One faulty entry spoils the whole for YAML, so each is tried by itself.
            fields[key] = _as_yaml(f"{key}: {value}").get(key, words)
    return {key: " ".join(valid(value).split()) for key, value in fields.items()}


def _as_yaml(text: str) -> dict[str, str]:
    import yaml

    try:
        # BaseLoader reads every value as text, even `name: 2048`.
        table = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    entries = table.items() if isinstance(table, dict) else ()
    return {_plain_key(key): value for key, value in entries if isinstance(value, str)}


def _plain_key(key: str) -> str:
    return key.lower().replace("_", "-")
