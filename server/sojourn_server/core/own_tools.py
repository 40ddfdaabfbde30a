"""The tools that Sojourn itself defines."""

import functools

from sojourn import v1 as pb
from sojourn_server.config.fields import ASK_USER_NAME
from sojourn_server.core import schemas
from sojourn_server.core.tool_rule import ToolRule

# Each reload can bring new descriptions.
_REMEMBERED_RULES = 4096


def define_tool(name: str, description: str, **parameters: dict[str, object]) -> pb.ToolDefinition:
    """Defines one of Sojourn's own tools."""
    parameters_json = schemas.object_schema(**parameters)
    return pb.ToolDefinition(name=name, description=description, parameters_json=parameters_json)


READ_RESULT = ToolRule(
    define_tool(
        "read_result",
        "Reads on in a tool result or a file that was too large to show whole.",
        id={"type": "string", "pattern": "^[\\w-]*$"},
        offset={"type": "integer", "minimum": 0, "description": "In bytes."},
    ),
    on_crash="retry",
)
ASK_USER = ToolRule(
    define_tool(
        ASK_USER_NAME,
        "Asks the user a question, and returns the answer. Use it where you cannot go on without.",
        question={"type": "string", "minLength": 1, "maxLength": 8000},
        choices={
            "type": "array",
            "items": {"type": "string", "maxLength": 500},
            "maxItems": 50,
            "default": [],
            "description": "Answers to offer, if there are only a few.",
        },
    ),
    runner="user",
    source=ASK_USER_NAME,
)
STOP_LOOP = ToolRule(
    define_tool(
        "stop_loop",
        "Ends this recurring task for good. Call it once the goal is reached.",
        reason={"type": "string", "maxLength": 1000},
        output={"type": "string", "maxLength": 32000, "default": ""},
    ),
    runner="stop_loop",
)


@functools.lru_cache(_REMEMBERED_RULES)
def subagent_rule(name: str, description: str, background: bool) -> ToolRule:
    task = {"type": "string", "minLength": 1, "description": "All that it needs: it sees no more."}
    about = f"Gives a task to the agent {name}, and returns its answer. {description}".strip()
    return ToolRule(define_tool(name, about, task=task), "subagent", background=background)


@functools.lru_cache(_REMEMBERED_RULES)
def handoff_rule(choices: tuple[tuple[str, str], ...]) -> ToolRule:
    listed = "".join(f"\n- {name}: {description}".rstrip(": ") for name, description in choices)
    definition = define_tool(
        "handoff",
        f"Passes this conversation to another agent for good:{listed}",
        agent={"type": "string", "enum": [name for name, _ in choices]},
        reason={"type": "string", "maxLength": 1000, "default": ""},
    )
    return ToolRule(definition, "handoff")
