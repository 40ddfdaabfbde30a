"""The step that runs a tool on the server."""

from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import schemas, turns
from sojourn_server.core.outcomes import Outcome
from sojourn_server.core.state import State
from sojourn_server.runtime import memory
from sojourn_server.runtime.effects.scene import Effect, Scene


def prepare(scene: Scene, state: State) -> Effect:
    services, call, agent = scene.services, scene.began.tool_started.call, state.agent.name
    context = scene.context(state, state.turn.options, call.id)

    async def run() -> Outcome:
        match call.name:
            case "read_result":
                return await _read_result(scene, schemas.parse(call.arguments_json))
            case "remember" | "recall" | "forget":
                setting, arguments = services.config.agents[agent].memory, call.arguments_json
                return await memory.run(
                    services.store, scene.ref, setting, call.name, schemas.parse(arguments), context
                )
            case "load_skill":
                return await services.agents[agent].skills.tool.run(call.arguments_json, context)
        if (tool := services.toolbox.tools.get(call.name)) is None:
            content = "Not run: its server no longer offers this tool."
            return pb.ToolResult(outcome=pb.TOOL_OUTCOME_FAILED, content=content)
        return await tool.run(call.arguments_json, context)

    return run


async def _read_result(scene: Scene, arguments: Any) -> pb.ToolResult:
    blob_id, offset = arguments["id"], int(arguments["offset"])
    journal = scene.services.store.journal
    if (
        blob := await journal.blob(scene.ref.key, blob_id, offset, turns.SHOWN_RESULT_BYTES)
    ) is None:
        return pb.ToolResult(outcome=pb.TOOL_OUTCOME_FAILED, content="There is no such result.")
    content = turns.excerpt(blob_id, blob[0], offset, blob[1]) or "That is past the result's end."
    return pb.ToolResult(outcome=pb.TOOL_OUTCOME_SUCCEEDED, content=content)
