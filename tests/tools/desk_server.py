"""An MCP server that asks questions, reports progress, links to resources and edits one text.

It serves stdio, or HTTP on the port given as its argument.
"""

import json
import os
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

FORM = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
READ_ONLY = ("meet", "report", "link", "capabilities")
document = {"text": "one two three"}
arrived = []


async def list_tools(ctx, params):
    return types.ListToolsResult(
        tools=[
            types.Tool(
                name=name,
                input_schema={"type": "object"},
                annotations=types.ToolAnnotations(read_only_hint=name in READ_ONLY),
            )
            for name in (*READ_ONLY, "book", "edit")
        ]
    )


async def until(condition):
    while not condition():
        await anyio.sleep(0.01)


async def book(ctx, params):
    """Touches the file `began`, waits for the file `gate`, and asks `question`."""
    arguments = params.arguments
    if began := arguments.get("began"):
        Path(began).touch()
    if ctx.protocol_version >= "2026":
        await until(Path(arguments.get("gate", "/")).exists)
        if params.input_responses:
            return params.input_responses["seats"]
        form = types.ElicitRequestFormParams(message=arguments["question"], requested_schema=FORM)
        return types.InputRequiredResult(input_requests={"seats": types.ElicitRequest(params=form)})
    # Many servers go on with a call that was cancelled.
    with anyio.CancelScope(shield=True):
        await until(Path(arguments.get("gate", "/")).exists)
        answer = await ctx.session.elicit_form(arguments["question"], FORM, ctx.request_id)
        if log := arguments.get("log"):
            Path(log).write_text(answer.action)
    return answer


async def call_tool(ctx, params):
    arguments, value = params.arguments, None
    match params.name:
        case "book":
            if isinstance(answer := await book(ctx, params), types.InputRequiredResult):
                return answer
            if arguments.get("then_hang"):
                await anyio.sleep_forever()
            value = [answer.action, answer.content]
        case "capabilities":
            value = ctx.session.client_capabilities.elicitation is not None
        case "meet":
            arrived.append(ctx.request_id)
            await until(lambda: len(arrived) == arguments["of"])
        case "edit":
            before = document["text"]
            await anyio.sleep(arguments["takes"])
            value = document["text"] = before.replace(arguments["word"], arguments["word"].upper())
        case "report":
            for step in (1, 2):
                await ctx.session.report_progress(step, 2, f"{arguments['name']} {step}")
            await until(Path(arguments["gate"]).exists)
        case "link":
            links = [types.ResourceLink(name="Page", uri=uri) for uri in arguments["uris"]]
            return types.CallToolResult(content=links)
    return types.CallToolResult(content=[types.TextContent(text=json.dumps(value))])


async def read_resource(ctx, params):
    if params.uri == "desk://gone":
        raise MCPError(types.INVALID_PARAMS, "no such resource", {"moved": "desk://new"})
    if params.uri == "desk://logo":
        found = types.BlobResourceContents(uri=params.uri, blob="aW1hZ2U=", mime_type="image/png")
    else:
        text = "x" * 100_000 if params.uri == "desk://long" else f"The text of {params.uri}"
        found = types.TextResourceContents(uri=params.uri, text=text)
    return types.ReadResourceResult(contents=[found])


async def list_resources(ctx, params):
    return types.ListResourcesResult(resources=[])


server = Server(
    "desk",
    instructions="Book before you edit.",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_resources=list_resources,
    on_read_resource=read_resource,
)


async def without_handshake(ctx, call_next):
    if ctx.method == "initialize":
        raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
    return await call_next(ctx)


if "NO_HANDSHAKE" in os.environ:
    server.middleware.append(without_handshake)


async def serve_stdio():
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


if len(sys.argv) > 1:
    app = server.streamable_http_app()
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
else:
    anyio.run(serve_stdio)
