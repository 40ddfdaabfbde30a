"""The [checks.NAME] and [evidence.NAME] sections."""

import re
from collections.abc import Mapping
from typing import Literal
from urllib.parse import urlsplit

from msgspec import field, structs

from sojourn_server.config.commands import INSTANCE, PLACEHOLDER, check_command, check_folder
from sojourn_server.config.fields import Count, Function, Seconds, Section

# Each table maps a key that chooses a kind of provider to the keys that may go with it.
_CHECKS = {
    "command": ("cwd", "env", "env_from"),
    "judge": ("criteria",),
    "approval": (),
    "python": (),
    "bind_later": (),
}
_EVIDENCE = {
    "file": ("root", "format", "immutable"),
    "url": ("token_env", "headers", "headers_from", "format", "immutable"),
    "git": ("baseline", "paths"),
    "python": (),
    "bind_later": (),
}


class Binding(Section, frozen=True):
    python: Function = None
    # If this is set, the program that embeds the server binds the provider.
    bind_later: bool = False
    timeout: Seconds = 600
    max_parallel: Count = 64


class Check(Binding, frozen=True):
    command: tuple[str, ...] = ()
    cwd: str = ""
    env: dict[str, str] = field(default_factory=dict)
    # This maps each variable of the child to the server's variable that holds its value.
    env_from: dict[str, str] = field(default_factory=dict)

    judge: str = ""  # The judge is a model, written as PROVIDER:MODEL.
    criteria: str = ""

    approval: str = ""  # This is the question that a person is asked.

    # These are acquired each time that the check is asked, and so show what the answer has done.
    evidence: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_keys(self, _CHECKS)
        if self.judge and not all(self.judge.partition(":")):
            raise ValueError(f"judge must be written as PROVIDER:MODEL, not {self.judge!r}")
        if self.judge and not self.criteria.strip():
            raise ValueError("a judge needs criteria")
        check_command(self.command, self.cwd, self.env)


class Evidence(Binding, frozen=True):
    timeout: Seconds = 60

    file: str = ""
    root: str = ""

    url: str = ""
    token_env: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    # This maps each header to the environment variable that holds its value.
    headers_from: dict[str, str] = field(default_factory=dict)

    format: Literal["text", "json"] | None = None
    immutable: bool = False

    git: str = ""  # This is the repository's folder.
    baseline: str = ""
    paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_keys(self, _EVIDENCE)
        _check_template("url", self.url)
        for path in filter(None, (self.file, *self.paths)):
            _check_template("file" if self.file else "paths", path.replace(INSTANCE, ""))
        check_folder("root", self.root)
        check_folder("git", self.git)
        if self.url:
            _check_address(self.url)
        if not all(map(stays_inside, filter(None, (self.file, *self.paths)))):
            key, top = ("file", "root") if self.file else ("paths", "git")
            raise ValueError(f"{key} must lie inside the folder that {top} names")
        if PLACEHOLDER.search(self.file) and not self.root:
            raise ValueError(
                "a file with a {placeholder} needs a root: the folder that it stays in"
            )


def stays_inside(path: str) -> bool:
    """Says whether a path, as written, stays inside the folder that it starts from."""
    return not path.startswith("/") and "\0" not in path and ".." not in path.split("/")


def _check_keys(section: Binding, kinds: Mapping[str, tuple[str, ...]]) -> None:
    values = structs.asdict(section)
    given = [key for key, value in values.items() if value or callable(value)]
    chosen = [kind for kind in kinds if kind in given]
    if len(chosen) != 1:
        raise ValueError(f"give exactly one of {', '.join(kinds)}")
    for key in given:
        owners = [kind for kind, keys in kinds.items() if key in keys]
        if owners and chosen[0] not in owners:
            raise ValueError(f"{key} goes with {' or '.join(owners)}")


def _check_template(key: str, template: str) -> None:
    if re.search("[{}]", PLACEHOLDER.sub("", template)):
        raise ValueError(f"{key} has a placeholder that is not {{input.KEY}} or {{inputs.NAME}}")


def _check_address(url: str) -> None:
    """Checks a URL template. No message repeats the URL, because it may hold a key."""
    if not re.fullmatch(r"https?://[^/?#@{\s]+(/\S*)?", PLACEHOLDER.sub("{}", url)):
        raise ValueError(
            "url must be http(s)://HOST[:PORT]/PATH, with no password, "
            "and with placeholders only after the host"
        )
    try:
        # Reading the port is what validates it.
        urlsplit(url).port  # noqa: B018
    except ValueError:
        raise ValueError("url has a host or port that is not valid") from None
