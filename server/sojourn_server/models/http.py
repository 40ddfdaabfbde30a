"""What the server's HTTP requests share, whether to a model's provider or to a webhook."""

import base64
import urllib.request

import aiohttp
import httpx

NETWORK_ERRORS = (
    httpx.HTTPError,
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    OSError,
    UnicodeError,  # This comes from a status line that is not text.
    RuntimeError,  # This comes from reading on after a broken chunk closed the connection.
)


def basic_credentials(url: httpx.URL) -> str:
    pair = f"{url.username}:{url.password}"
    return base64.b64encode(pair.encode()).decode() if url.userinfo else ""


def proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or any(map(urllib.request.proxy_bypass, (url.netloc.decode(), url.host))):
        return None
    proxy = httpx.Proxy(address if "://" in address else f"http://{address}")
    if proxy.url.scheme not in ("http", "https"):
        raise ValueError("not an HTTP proxy")
    return proxy
