"""Serves the inspector's files. They hold no data, so they need no token."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from sojourn_server.transports.http import refusals

_FOLDER = Path(__file__).parents[2] / "web"
_PAGE = "index.html"
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}
# Trusted types with no policy make the browser refuse every way of turning a string into markup.
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_PAGE_HEADERS = {
    "Content-Security-Policy": _PAGE_POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
}


class _File(NamedTuple):
    body: bytes
    headers: dict[str, str]


class Inspector:
    """The files are read once, so no request's path ever reaches the file system."""

    def __init__(self) -> None:
        self._files = {
            f"/ui/{path.relative_to(_FOLDER).as_posix()}": _read(path)
            for path in _FOLDER.rglob("*")
            if path.suffix in _MEDIA_TYPES
        }
        self._files["/"] = page = self._files.pop(f"/ui/{_PAGE}")
        page.headers.update(_PAGE_HEADERS)

    async def handle(self, request: web.BaseRequest, headers: dict[str, str]) -> web.Response:
        if not (file := self._files.get(request.path)):
            raise refusals.no_such_path(request)
        if request.method not in ("GET", "HEAD"):
            raise refusals.Misfit(405, "use GET", Allow="GET, HEAD")
        headers |= file.headers
        if request.headers.get("If-None-Match") == file.headers["ETag"]:
            return web.Response(status=304, headers=headers)
        return web.Response(body=file.body, headers=headers)


def _read(path: Path) -> _File:
    body = path.read_bytes()
    headers = {
        "Content-Type": _MEDIA_TYPES[path.suffix],
        "ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
        # A browser asks each time, so it never mixes the modules of two releases.
        "Cache-Control": "no-cache",
    }
    return _File(body, headers)
