"""How the inspector's files are served. What they do is checked in browser/."""

import posixpath
import re
from pathlib import Path

import sojourn_server
from tests.access.support import TWO_TENANTS
from tests.web.support import raw, status_of

FOLDER = Path(sojourn_server.__file__).with_name("web")
REFERENCES = re.compile(r'(?:from ?|href=|src=)"([\w./-]+\.(?:js|css|svg))"')


async def test_the_page_needs_no_token_and_may_load_only_from_its_own_origin(start):
    page = await (await start(tokens=TWO_TENANTS)).web().http.get("/")
    assert (page.status, page.content_type) == (200, "text/html")
    policy = dict(
        each.split(" ", 1) for each in page.headers["Content-Security-Policy"].split("; ")
    )
    assert policy == {
        **dict.fromkeys(("default-src", "base-uri", "form-action", "frame-ancestors"), "'none'"),
        **dict.fromkeys(("script-src", "style-src", "connect-src"), "'self'"),
        "img-src": "'self' data:",
        "require-trusted-types-for": "'script'",
        "trusted-types": "'none'",
    }


async def test_the_page_leads_to_every_file_and_none_of_those_can_be_a_page(start):
    http, found, unread = (await start()).web().http, set(), ["/"]
    while unread:
        response = await http.get(path := unread.pop())
        assert response.status == 200, path
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert ("sandbox" in response.headers["Content-Security-Policy"]) == (path != "/")
        for name in REFERENCES.findall(await response.text()):
            base = posixpath.dirname(path) if name.startswith(".") else "/"
            if (target := posixpath.normpath(posixpath.join(base, name))) not in found:
                found.add(target)
                unread.append(target)
    files = (path for path in FOLDER.rglob("*") if path.suffix in (".js", ".css", ".svg"))
    assert found == {f"/ui/{path.relative_to(FOLDER)}" for path in files}


async def test_a_file_that_the_browser_has_is_not_sent_again(start):
    http = (await start()).web().http
    tag = (await http.get("/ui/app.js")).headers["ETag"]
    assert (await http.get("/ui/app.js", headers={"If-None-Match": tag})).status == 304
    assert (await http.get("/ui/html.js", headers={"If-None-Match": tag})).status == 200


async def test_nothing_else_is_served(start):
    http = (site := await start()).web().http
    for path in "/ui", "/ui/", "/ui/index.html", "/ui/../server.py", "/ui/%2e%2e/server.py":
        request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"
        async with raw(site.address, request.encode()) as (reader, _):
            assert await status_of(reader) == 404, path
    assert (await http.post("/")).status == 405
    assert (await http.get("/", headers={"Host": "other.example"})).status == 403
