"""The providers that Sojourn knows: their settings, and where their own SDKs look for them."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from sojourn_server.config.providers import Provider, is_http_url

_BEARER = {"api": "anthropic", "api_key_header": "authorization"}
SETTINGS: dict[str, Mapping[str, str]] = {
    "openai": {"api": "openai-responses", "api_key_env": "OPENAI_API_KEY"},
    "anthropic": {"api": "anthropic", "api_key_env": "ANTHROPIC_API_KEY"},
    "ollama": {},
    "llama-cpp": {},
    "gemini": {"api_key_env": "GEMINI_API_KEY"},
    "openrouter": {"api_key_env": "OPENROUTER_API_KEY"},
    "azure": {"api": "openai-responses", "api_key_env": "AZURE_OPENAI_API_KEY"},
    "vertex": _BEARER,
    "bedrock": {**_BEARER, "api_key_env": "AWS_BEARER_TOKEN_BEDROCK"},
}
# Sections of these names have always kept the vendor's settings beside a base_url of their own.
_RESERVED = ("openai", "anthropic", "ollama")

_URLS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "ollama": "http://127.0.0.1:11434/v1",
    "llama-cpp": "http://127.0.0.1:8080/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "openrouter": "https://openrouter.ai/api/v1",
}
# OpenRouter is not among them, since it shortens the requests of models with small windows.
_STRICT_HOSTS = {urlsplit(_URLS[name]).hostname for name in ("openai", "anthropic", "gemini")}
# Each has the variable that the vendor's SDK reads, and the path that the SDK adds to its value.
_URL_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", ""),
    "anthropic": ("ANTHROPIC_BASE_URL", "/v1"),
    "ollama": ("OLLAMA_HOST", "/v1"),
    "azure": ("AZURE_OPENAI_ENDPOINT", "/openai/v1"),
    "vertex": ("ANTHROPIC_VERTEX_BASE_URL", ""),
    "bedrock": ("ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "/v1"),
}
_REGION_VARIABLES = {"vertex": ["CLOUD_ML_REGION"], "bedrock": ["AWS_REGION", "AWS_DEFAULT_REGION"]}
_PROJECT_VARIABLES = ["ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"]
_VERTEX_HOSTS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}


def with_built_in(sections: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Adds the providers that need no section, and gives each section its vendor's settings."""
    completed = {"demo": {"api": "demo"} | sections.get("demo", {})}
    for name in (*SETTINGS, *sections):
        section = sections.get(name, {})
        # A name alone must not send a vendor's key to some other server.
        implied = name in _RESERVED or (name in SETTINGS and "base_url" not in section)
        vendor = section.get("vendor", name if implied else "")
        completed.setdefault(name, {"vendor": vendor, **SETTINGS.get(str(vendor), {}), **section})
    return completed


def base_url(provider: Provider) -> str:
    """Raises ValueError. Only providers in use are asked, so a stray variable stops nothing."""
    url = provider.base_url or _url_from_environment(provider.vendor) or _public_url(provider)
    if provider.vendor == "vertex":
        project = _setting("project", provider.project, _PROJECT_VARIABLES, r"[a-z0-9][a-z0-9.:-]*")
        return _below(url, f"/projects/{project}/locations/{region(provider)}")
    return url


def refuses_overflow(provider: Provider) -> bool:
    """Whether its server is known to refuse a request that is too large, and never to cut one."""
    with contextlib.suppress(ValueError):
        return provider.in_cloud or urlsplit(base_url(provider)).hostname in _STRICT_HOSTS
    return False


def region(provider: Provider) -> str:
    return _setting("region", provider.region, _REGION_VARIABLES[provider.vendor], "[a-z0-9-]+")


def _setting(key: str, stated: str, variables: list[str], pattern: str) -> str:
    value = next(filter(None, (stated, *map(os.environ.get, variables))), "")
    if not value:
        raise ValueError(f"There is no {key}: set `{key}` in its section, or {variables[0]}.")
    if not re.fullmatch(pattern, value):
        raise ValueError(f"The {key} must be an id in lower case: check `{key}` or {variables[0]}.")
    return value


def _url_from_environment(vendor: str) -> str:
    variable, path = _URL_VARIABLES.get(vendor, ("", ""))
    if not (url := os.environ.get(variable, "").strip()):
        return ""
    if vendor == "ollama" and "://" not in url:
        host, slash, rest = url.partition("/")
        host = f"127.0.0.1{host}" if host.startswith(":") else host
        port = "" if re.search(r":\d+$", host) else ":11434"
        url = f"http://{host}{port}{slash}{rest}"
    if not is_http_url(url) or re.search(r"\s", url):
        # To go on with the public address would send it a key that was meant for a gateway.
        raise ValueError(f"{variable} is not an HTTP URL.")
    return _below(url, path)


def _public_url(provider: Provider) -> str:
    match provider.vendor:
        case "azure":
            raise ValueError("There is no address: set AZURE_OPENAI_ENDPOINT, or a base_url.")
        case "bedrock":
            return f"https://bedrock-mantle.{region(provider)}.api.aws/anthropic/v1"
        case "vertex":
            place = region(provider)
            return f"https://{_VERTEX_HOSTS.get(place, f'{place}-aiplatform')}.googleapis.com/v1"
    return _URLS[provider.vendor]


def _below(url: str, path: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/") + path).geturl()
