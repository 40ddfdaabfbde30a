"""The [providers.NAME] sections."""

import os
import re
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from sojourn_server.config.fields import (
    Bindable,
    Count,
    CountOrZero,
    Function,
    Seconds,
    SecondsOrZero,
)

HEADER_VALUE = re.compile(r"[ -~]*")
_LONGEST_SWITCH = 10

Vendor = Literal[
    "",
    "openai",
    "anthropic",
    "ollama",
    "llama-cpp",
    "gemini",
    "openrouter",
    "azure",
    "vertex",
    "bedrock",
]


class Provider(Bindable, frozen=True):
    api: Literal["openai-chat", "openai-responses", "anthropic", "demo"] = "openai-chat"
    base_url: str = ""
    vendor: Vendor = ""
    region: str = ""
    project: str = ""
    api_key: Function = None
    api_key_env: str = ""
    api_key_header: str = ""
    # These defaults are not shared, because msgspec copies them for each instance.
    headers: dict[str, str] = {}  # noqa: RUF012
    extra_body: dict[str, Any] = {}  # noqa: RUF012
    context_window: Count | None = None
    may_truncate: bool | None = None
    max_concurrent: Count = 1000
    retries: CountOrZero = 3
    retry_delay: SecondsOrZero = 0.5
    idle_timeout: Seconds = 300
    timeout: Seconds = 1800

    # These keys cover the ways in which servers that speak openai-chat differ.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    stream_options: bool = True
    schema_with_tools: bool = False

    # The loader sets this to the config's folder, from which api_key is imported.
    folder: str = "."

    def __post_init__(self) -> None:
        # No message repeats a value, because it may hold a secret.
        url = self.base_url
        needed = self.api != "demo" and (url or not self.vendor)
        if needed and (not is_http_url(url) or re.search(r"\s", url)):
            raise ValueError('base_url must be an HTTP URL, as in "http://127.0.0.1:8000/v1"')
        if not (self.api_key is None or callable(self.api_key) or _is_name(self.api_key)):
            raise ValueError(
                'api_key must name a function, as in "module:function": '
                "keep a key in a variable, and name that in api_key_env"
            )
        if self.vendor == "vertex" and self.api not in ("anthropic", "demo"):
            raise ValueError('the vendor "vertex" serves only api = "anthropic"')
        if self.region and self.vendor not in ("vertex", "bedrock"):
            raise ValueError('region needs vendor = "vertex" or "bedrock"')
        if self.project and self.vendor != "vertex":
            raise ValueError('project needs vendor = "vertex"')
        if not re.fullmatch(r"[A-Z0-9_]*|\w{1,30}", self.api_key_env):
            raise ValueError("api_key_env must name an environment variable, not hold the key")
        for name in (*self.headers, self.api_key_header or "authorization"):
            if not re.fullmatch(r"[\w-]+", name, re.ASCII):
                raise ValueError("a header's name must be made of letters, digits and hyphens")
        for name, value in self.headers.items():
            if not HEADER_VALUE.fullmatch(value):
                raise ValueError(f"headers.{name} must be one line of ASCII")

    @property
    def in_cloud(self) -> bool:
        """Whether the server's own cloud identity stands in where there is no key."""
        return self.vendor in ("azure", "vertex", "bedrock")

    @property
    def is_at_google(self) -> bool:
        return (urlsplit(self.base_url).hostname or "").endswith(".googleapis.com")

    def known_keys(self) -> list[str]:
        """Short values are left out, because they are versions and switches."""
        given = os.environ.get(self.api_key_env, "").strip(), *self.headers.values()
        url = urlsplit(self.base_url if is_http_url(self.base_url) else "")
        in_url = url.password or url.username or "", *dict(parse_qsl(url.query)).values()
        return [value for value in (*given, *in_url) if len(value) > _LONGEST_SWITCH]


def _is_name(value: object) -> bool:
    module, _, function = value.partition(":") if isinstance(value, str) else ("", "", "")
    return all(word.isidentifier() for word in f"{module}.{function}".split("."))


def is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
