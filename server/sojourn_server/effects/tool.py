"""Runs a tool on the server."""

from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.core.calls.arguments import as_given
from sojourn_server.core.calls.dispatch import RunTool
from sojourn_server.core.files import EXCERPT_BYTES, excerpt
from sojourn_server.effects.code import UserCode
from sojourn_server.effects.guards import GuardedLine
from sojourn_server.effects.scene import Scene
from sojourn_server.shares import TENANT
from sojourn_server.slices import sliced
from sojourn_server.store import Store, naming
from sojourn_server.store.journal import LAST
from sojourn_server.tools import memory, results
from sojourn_server.turnstile import aside


async def run(store: Store, code: UserCode, effect: RunTool, scene: Scene) -> pb.ToolResult:
    name, arguments_json, context = effect.call.name, effect.call.arguments_json, effect.context
    match name:
        case "read_result":
            return await _read_result(store, scene.history.key, arguments_json)
        case "remember" | "recall" | "forget":
            scope = code.agents[context.agent].memory
            return await memory.run(store.memories, scope, name, arguments_json, context)
        case "load_skill":
            return await code.agents[context.agent].skills.tool.run(arguments_json, context)
    if (tool := code.tool(name)) is None:
        return results.failed("Not run: its server no longer offers this tool.")
    if tool.reads_links:
        link = pb.ResourceLink(server=tool.source, uri=schemas.parse(arguments_json)["uri"])
        if not await _was_given(store, scene.history.key, link):
            return results.failed("Not run: no tool of this server has returned that link here.")
    if effect.guarding_agents:
        context = replace(context, line=GuardedLine(code, effect.guarding_agents, context))
    given = await sliced(as_given, effect.call)
    running = code.toolbox.stragglers.run_apart(tool, given.arguments_json, context)
    return await (aside(running) if TENANT.get() else running)


async def _was_given(store: Store, key: int, link: pb.ResourceLink) -> bool:
    """The journal is asked, so a link outlasts a restart and is of no use to another session."""
    before = LAST
    while events := await store.journal.page_back(key, before, ["tool_finished"]):
        if any(link in event.tool_finished.result.links for event in events):
            return True
        before = min(event.seq for event in events)
    return False


async def _read_result(store: Store, key: int, arguments_json: str) -> pb.ToolResult:
    arguments = schemas.parse(arguments_json)
    blob_id, offset = arguments["id"], int(arguments["offset"])
    is_file = await naming.file_sizes(store.journal, key, [blob_id])
    if not (blob := is_file and await store.journal.blob(key, blob_id, offset, EXCERPT_BYTES)):
        return results.failed("There is no such result.")
    content = excerpt(blob_id, blob[0], offset, blob[1]) or "That is past the result's end."
    return pb.ToolResult(outcome=pb.TOOL_OUTCOME_SUCCEEDED, content=content)
