"""An MCP server made with the SDK. It serves stdio, or HTTP on the port given as its argument."""

import base64
import json
import os
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from starlette.responses import PlainTextResponse

PAGE = 3
names = ["echo", "about", "hang", "die", "refuse", "fail", "grow", "big"]
changes = InMemorySubscriptionBus()


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(
            name=name,
            input_schema={"type": "object"},
            annotations=types.ToolAnnotations(read_only_hint=True) if name == "echo" else None,
        )
        for name in names[start : start + PAGE]
    ]
    more = start + PAGE < len(names)
    return types.ListToolsResult(tools=tools, next_cursor=str(start + PAGE) if more else None)


def note(arguments, word):
    with Path(arguments["log"]).open("a") as log:
        log.write(word + "\n")


async def call_tool(ctx, params):
    arguments = params.arguments
    text = json.dumps(arguments)
    match params.name:
        case "about":
            headers = dict(ctx.request.headers) if ctx.request else {}
            text = json.dumps({"pid": os.getpid(), "meta": params.meta, "headers": headers})
            if arguments.get("as_file"):
                blob = base64.b64encode(text.encode()).decode()
                file = types.BlobResourceContents(uri="file:///about.json", blob=blob)
                return types.CallToolResult(content=[types.EmbeddedResource(resource=file)])
        case "hang":
            note(arguments, "began")
            try:
                await anyio.sleep_forever()
            finally:
                note(arguments, "cancelled")
        case "die":
            note(arguments, "began")
            os._exit(1)
        case "refuse":
            raise MCPError(arguments["code"], "no such order")
        case "grow":
            names.append("added")
            await changes.publish(ToolsListChanged())
            await ctx.session.send_tool_list_changed()
        case "big":
            text = "x" * arguments["size"]
    content = [types.TextContent(text=text)]
    return types.CallToolResult(content=content, is_error=params.name == "fail")


server = Server(
    "test",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_subscriptions_listen=ListenHandler(changes),
)


async def serve_stdio():
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as (read, write):
        await server.run(read, write, options)


def behind_gateway(app):
    """A GET of /status/N makes the gateway answer the next tool call itself, with that status."""
    statuses = []

    async def gateway(scope, receive, send):
        if scope["type"] == "http" and scope["path"].startswith("/status/"):
            statuses.append(int(scope["path"].removeprefix("/status/")))
            await PlainTextResponse("")(scope, receive, send)
        elif statuses and (b"mcp-method", b"tools/call") in scope["headers"]:
            await PlainTextResponse("", statuses.pop())(scope, receive, send)
        else:
            await app(scope, receive, send)

    return gateway


if len(sys.argv) > 1:
    app = behind_gateway(server.streamable_http_app())
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
else:
    anyio.run(serve_stdio)
