"""Keeps other sites' pages away, since a browser lets any page send requests to this port."""

import ipaddress

from aiohttp import web

from sojourn_server.config import Config
from sojourn_server.errors import Code, Fault
from sojourn_server.text import quoted

PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST",
    # The wildcard does not cover Authorization.
    "Access-Control-Allow-Headers": "Authorization, *",
    "Access-Control-Max-Age": "7200",
}


def admit(request: web.BaseRequest, config: Config) -> dict[str, str]:
    """Gives the headers that let the request's page read the response."""
    host, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
    # A site can point its own name at this address. A token or a certificate would give it away.
    if not (config.tokens or config.jwt or config.tls or _is_known(_name_in(host), config)):
        raise _refused(f"a server with no tokens does not answer to the name {quoted(host)}")
    if origin is None or (host and origin.partition("://")[2] == host):
        return {}
    if origin not in config.http_origins:
        raise _refused(f"pages of {quoted(origin)} may not call this server")
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}


def _is_known(name: str, config: Config) -> bool:
    if name in ("localhost", "127.0.0.1", _name_in(config.http.lower())):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return any(name == _name_in(each.partition("://")[2]) for each in config.http_origins)
    return True


def _name_in(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _refused(problem: str) -> Fault:
    return Fault(Code.PERMISSION_DENIED, "FOREIGN_ORIGIN", f"{problem}: list it in http_origins")
