"""A site with a chat page. The site signs a user in, and the page then talks to Sojourn itself."""

import asyncio
import contextlib
import socket
import sys
import tempfile
import tomllib
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from login import publish_key, token_for
from script import script

from sojourn_server.testing import ScriptedServer

HERE = Path(__file__).parent
USER = "user-1"


def site(server: ScriptedServer) -> web.Application:
    async def sign_in(request: web.Request) -> web.Response:
        """A real site would find the user from its own cookie."""
        api = f"http://{server.http_address}/ai-sdk/helper"
        return web.json_response({"api": api, "token": token_for(USER, "user")})

    def file(name: str) -> web.RouteDef:
        async def send(request: web.Request) -> web.FileResponse:
            return web.FileResponse(HERE / (name or "index.html"))

        return web.get(f"/{name}", send)

    app = web.Application()
    app.add_routes([web.post("/sign-in", sign_in)])
    app.add_routes(map(file, ["", "style.css", "dist/page.js"]))
    return app


@contextlib.asynccontextmanager
async def running(port: int) -> AsyncIterator[str]:
    config = HERE / "sojourn.toml"
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", port)) as door:
        origin = f"http://127.0.0.1:{door.getsockname()[1]}"
        jwt = tomllib.loads(config.read_text())["jwt"] | {"jwks": publish_key(folder)}
        async with ScriptedServer(script, config, jwt=jwt, http_origins=[origin]) as server:
            await (runner := web.AppRunner(site(server))).setup()
            try:
                await web.SockSite(runner, door).start()
                yield origin
            finally:
                await runner.cleanup()


async def main() -> None:
    async with running(int(sys.argv[1]) if sys.argv[1:] else 3000) as origin:
        print(f"Open {origin}", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
