"""The [providers.NAME] sections."""

from typing import Literal

from sojourn_server.config.fields import Count, CountOrZero, Seconds, Section


class Provider(Section, frozen=True):
    api: Literal["openai-chat", "openai-responses", "anthropic", "demo"] = "openai-chat"
    base_url: str = ""
    api_key_env: str = ""
    context_window: Count | None = None
    max_concurrent: Count = 1000
    retries: CountOrZero = 3
    idle_timeout: Seconds = 300
    timeout: Seconds = 1800


# A section with one of these names overrides it key by key.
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
    # Ollama's default window, beyond which it drops input without a word.
    "ollama": {"base_url": "http://127.0.0.1:11434/v1", "context_window": 4096},
}
