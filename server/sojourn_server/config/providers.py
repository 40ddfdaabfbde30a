"""The [providers.NAME] sections."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

from sojourn_server.config.fields import Count, CountOrZero, Seconds, SecondsOrZero, Section

HEADER_VALUE = re.compile(r"[ -~]*")


class Provider(Section, frozen=True):
    api: Literal["openai-chat", "openai-responses", "anthropic", "demo"] = "openai-chat"
    base_url: str = ""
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

    def __post_init__(self) -> None:
        # No message repeats a value, because it may hold a secret.
        url = self.base_url
        if self.api != "demo" and (not is_http_url(url) or re.search(r"\s", url)):
            raise ValueError('base_url must be an HTTP URL, as in "http://127.0.0.1:8000/v1"')
        if not re.fullmatch(r"[A-Z0-9_]*|\w{1,30}", self.api_key_env):
            raise ValueError("api_key_env must name an environment variable, not hold the key")
        for name in (*self.headers, self.api_key_header or "authorization"):
            if not re.fullmatch(r"[\w-]+", name, re.ASCII):
                raise ValueError("a header's name must be made of letters, digits and hyphens")
        for name, value in self.headers.items():
            if not HEADER_VALUE.fullmatch(value):
                raise ValueError(f"headers.{name} must be one line of ASCII")


def is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


# These providers need no section. A section of the same name overrides one key by key.
BUILT_IN: dict[str, dict[str, object]] = {
    "demo": {"api": "demo"},
    "openai": {
        "api": "openai-responses",
        "base_url": "https://api.openai.com/v1",
        "api_key_env": "OPENAI_API_KEY",
    },
    "anthropic": {
        "api": "anthropic",
        "base_url": "https://api.anthropic.com/v1",
        "api_key_env": "ANTHROPIC_API_KEY",
    },
    # This is Ollama's default window, beyond which it silently drops input.
    "ollama": {"base_url": "http://127.0.0.1:11434/v1", "context_window": 4096},
}
