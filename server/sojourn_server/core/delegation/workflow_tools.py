"""A workflow as a model sees it: a tool whose arguments are the workflow's input."""

import functools

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.workflows import Workflow
from sojourn_server.core import schemas
from sojourn_server.core.tool_rule import ToolRule

_WRAPPER = "input"
_REMEMBERED = 4096


def rule(name: str, description: str, workflow: Workflow) -> ToolRule:
    return _rule(name, description, schemas.as_json(workflow.input_schema), workflow.background)


def input_of(arguments_json: str, workflow: Workflow) -> str:
    if _is_object(schemas.as_json(workflow.input_schema)):
        return arguments_json
    given = msgspec.json.decode(arguments_json, type=dict[str, msgspec.Raw])
    return bytes(given.get(_WRAPPER, b"null")).decode()


@functools.lru_cache(_REMEMBERED)
def _rule(name: str, description: str, schema_json: str, background: bool) -> ToolRule:
    definition = pb.ToolDefinition(
        name=name,
        description=f"Runs the workflow {name}, and returns its output. {description}".strip(),
        parameters_json=schema_json if _is_object(schema_json) else _wrapped(schema_json),
    )
    return ToolRule(definition, "subagent", background=background)


def _is_object(schema_json: str) -> bool:
    schema = schemas.parse(schema_json or "{}")
    return isinstance(schema, dict) and schema.get("type") == "object"


def _wrapped(schema_json: str) -> str:
    """A tool's arguments are always an object, so any other input is its one argument."""
    wrapper: dict[str, object] = {"type": "object", "additionalProperties": False}
    if not schema_json:
        about = {"description": "The workflow's input, as any JSON value."}
        return schemas.as_json(wrapper | {"properties": {_WRAPPER: about}})
    # The schema is no longer the root, from which its references start.
    moved = schemas.as_json({_WRAPPER: schemas.parse(schema_json)})
    moved = moved.replace('"$ref":"#/', f'"$ref":"#/properties/{_WRAPPER}/')
    moved = moved.replace('"$ref":"#"', f'"$ref":"#/properties/{_WRAPPER}"')
    return schemas.as_json(wrapper | {"properties": msgspec.Raw(moved), "required": [_WRAPPER]})
