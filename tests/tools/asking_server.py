"""An MCP server that asks in both of the official SDK's ways. It takes a mode and a port."""

import sys
from typing import Annotated

import pydantic
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve

server = MCPServer("asking")


class Form(pydantic.BaseModel):
    seats: int


def form() -> Elicit[Form]:
    return Elicit("How many?", Form)


@server.tool()
async def during(ctx: Context) -> int:
    return (await ctx.elicit("How many?", Form)).data.seats


@server.tool()
async def before(given: Annotated[Form, Resolve(form)]) -> int:
    return given.seats


if len(sys.argv) > 1:
    mode, port = sys.argv[1:]
    app = server.streamable_http_app(
        stateless_http=mode == "stateless", json_response=mode == "json"
    )
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="critical")
else:
    server.run()
