import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import sojourn
from sojourn_server.testing import ScriptedServer
from tests.access.support import secret_of
from tests.harness import PATIENCE
from tests.web.support import FREE_PORT

LOCAL = "http://127.0.0.1:", "https://127.0.0.1:", "data:", "blob:"
OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium")
    assert program, "these tests need `chromium` on the PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser):
    """Every test also checks that the page throws nothing, and asks nothing of another origin."""
    faults = []

    def check_message(message):
        # The browser itself logs each call that the server refuses.
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def check_request(request):
        if not request.url.startswith(LOCAL):
            faults.append(request.url)

    # The browser does not know the authority that the tests make up.
    with browser.new_context(reduced_motion="reduce", ignore_https_errors=True) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", check_message)
        page.on("request", check_request)
        yield page
    assert faults == []


class Site:
    def __init__(self, server, client, page):
        self.model, self.client, self._page = server.model, client, page
        self._address = server.http_address

    def open(self, route=""):
        self._page.goto(f"http://{self._address}/#/{route}")


@pytest.fixture
def serve(page, monkeypatch):
    """With `scopes`, there is a token of each name, and the client has the one named "all"."""
    with contextlib.ExitStack() as stack:

        def serve(script=None, scopes=None, **config):
            tokens = {}
            for name, granted in (scopes or {}).items():
                monkeypatch.setenv(f"TOKEN_{name}", secret_of(name))
                tokens[name] = {"token_env": f"TOKEN_{name}", "scopes": granted}
            server = ScriptedServer(script, http=FREE_PORT, tokens=tokens or None, **config)
            stack.enter_context(server)
            client = sojourn.Client(server.address, token=scopes and secret_of("all"))
            return Site(server, stack.enter_context(client), page)

        yield serve
