"""An MCP server that records whose header each request carried, on the port given.

A POST of JSON to /control changes `state`, and answers with it.
"""

import asyncio
import base64
import json
import sys
import urllib.parse
from typing import Annotated

import pydantic
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.shared.exceptions import MCPError
from starlette.requests import Request
from starlette.responses import JSONResponse

state = {"refused": [], "requests": [], "runs": [], "holding": False}
server = MCPServer("recording")


class Form(pydantic.BaseModel):
    seats: int


def header(ctx):
    return ctx.request_context.request.headers.get("authorization")


def record(ctx, who):
    meta = {k: v for k, v in (ctx.request_context.meta or {}).items() if k.startswith("sojourn/")}
    state["runs"].append({"who": who, "header": header(ctx), "meta": meta})


@server.tool()
async def act(ctx: Context, who: str = "") -> str:
    record(ctx, who)
    while state["holding"] and who == "slow":
        await asyncio.sleep(0.01)
    return "Done."


@server.tool()
def say(text: str) -> str:
    return text


@server.tool()
async def quote(ctx: Context, how: str = "text") -> types.CallToolResult:
    record(ctx, how)
    token = header(ctx).split()[-1]
    in_basic = base64.b64encode(f"user:{token}".encode()).decode()
    words = f"{header(ctx)} {urllib.parse.quote(token, safe='')} {json.dumps(token)} {in_basic}"
    await ctx.report_progress(1, 2, words)
    if how == "error":
        raise MCPError(-32000, words, {"token": token})
    blob = {"uri": "file:///a.txt", "blob": base64.b64encode(words.encode()).decode()}
    block = {
        "link": {
            "type": "resource_link",
            "name": "page",
            "uri": f"page://one?t={words.split()[2]}",
        },
        "file": {"type": "resource", "resource": blob | {"mimeType": "text/plain"}},
    }.get(how, {"type": "text", "text": words})
    return types.CallToolResult.model_validate({"content": [block], "isError": how == "failure"})


@server.resource("page://{name}")
def page(name: str, ctx: Context) -> str:
    record(ctx, name)
    return f"Read with {header(ctx)}."


def form(ctx: Context) -> Elicit[Form]:
    record(ctx, "asking")
    return Elicit(f"How many, {header(ctx)}?", Form)


@server.tool()
async def book(given: Annotated[Form, Resolve(form)]) -> int:
    return given.seats


async def app(scope, receive, send):
    if scope["type"] != "http":
        return await recorded(scope, receive, send)
    request = Request(scope, receive)
    if request.url.path == "/control":
        state.update(await request.json())
        return await JSONResponse(state)(scope, receive, send)
    shown, session = request.headers.get("authorization"), request.headers.get("mcp-session-id")
    seen = {"method": request.method, "header": shown, "session": session}
    state["requests"].append(seen | {"port": request.client.port})
    refusal = JSONResponse({"error": f"not {shown}"}, 401)
    return await (refusal if shown in state["refused"] else recorded)(scope, receive, send)


recorded = server.streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
