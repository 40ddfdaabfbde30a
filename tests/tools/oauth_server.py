"""An authorization server, and an MCP server that wants its tokens, on the port given.

A POST of JSON to /control changes `state`, and answers with it.
"""

import base64
import sys
import time
from urllib.parse import parse_qsl, unquote

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.requests import Request
from starlette.responses import JSONResponse

ORIGIN = f"http://127.0.0.1:{sys.argv[1]}"
state = {"secret": "the s3cret/+", "lifetime": 3600, "down": False, "valid": {}}
state |= {"grants": [], "refused": 0, "runs": 0}
server = MCPServer("guarded")


@server.tool()
def whoami(ctx: Context) -> str:
    state["runs"] += 1
    return ctx.request_context.request.headers["authorization"]


async def token(request):
    if state["down"]:
        return JSONResponse({}, 503)
    form = dict(parse_qsl((await request.body()).decode()))
    basic = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic "))
    given = form.pop("client_secret", None) or unquote(basic.decode().partition(":")[2])
    if given != state["secret"]:
        return JSONResponse({"error": "invalid_client", "error_description": f"not {given}"}, 401)
    state["grants"].append(form)
    issued = f"access-token-{len(state['grants'])}"
    state["valid"][issued] = time.time() + state["lifetime"]
    body = {"access_token": issued, "token_type": "Bearer", "expires_in": state["lifetime"]}
    return JSONResponse(body)


async def answer(request):
    """Returns None for a request that may go on to the MCP server."""
    path = request.url.path
    if path == "/control":
        state.update(await request.json())
        return JSONResponse(state)
    if path == "/token":
        return await token(request)
    if path == "/.well-known/oauth-authorization-server":
        endpoints = {"issuer": ORIGIN, "token_endpoint": f"{ORIGIN}/token"}
        return JSONResponse(endpoints | {"grant_types_supported": ["client_credentials"]})
    if path.startswith("/.well-known/oauth-protected-resource"):
        return JSONResponse({"resource": f"{ORIGIN}/mcp", "authorization_servers": [ORIGIN]})
    shown = request.headers.get("authorization", "").removeprefix("Bearer ")
    if state["valid"].get(shown, 0) > time.time():
        return None
    state["refused"] += 1
    return JSONResponse({}, 401, {"WWW-Authenticate": 'Bearer error="invalid_token"'})


async def app(scope, receive, send):
    own = await answer(Request(scope, receive)) if scope["type"] == "http" else None
    await (own or guarded)(scope, receive, send)


guarded = server.streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
