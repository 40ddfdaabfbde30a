"""Makes a tool of a typed Python function."""

import inspect
from typing import Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from sojourn import v1 as pb
from sojourn_server.config.tools import PythonTool
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.text import describe, valid
from sojourn_server.tools import results
from sojourn_server.tools.functions import FunctionFailed, FunctionTimedOut, UserFunction
from sojourn_server.tools.names import check_name
from sojourn_server.tools.review import Review
from sojourn_server.tools.tool import Tool

_MAX_PROBLEMS = 10


def python_tool(name: str, section: PythonTool, folder: str) -> Tool:
    check_name(name)
    place = f"tools.{name}.python"
    function = UserFunction(section.python, folder, place)
    parser, schema = _arguments(function, place)

    async def run(arguments_json: str, context: Context) -> pb.ToolResult:
        try:
            arguments = parser.validate_json(arguments_json)
        # A Pydantic model's validators are the user's code, and may raise anything.
        except BaseException as error:
            return results.failed(f"Invalid arguments: {_problems(error)}")
        try:
            return results.returned(await function.apply((), arguments, context, section.timeout))
        except FunctionTimedOut as error:
            return results.unknown(str(error))
        except FunctionFailed as error:
            return results.failed(str(error))

    return Tool(
        pb.ToolDefinition(name=name, description=valid(function.doc), parameters_json=schema),
        run,
        source=name,
        review=section.review == "always",
        review_if=Review(section.review, folder, f"tools.{name}.review").predicate(name),
        review_timeout=section.review_timeout,
        on_crash=section.on_crash,
        alone=section.alone,
    )


class _Untitled(GenerateJsonSchema):
    """Leaves out titles, which only repeat names and cost tokens in every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _arguments(function: UserFunction, place: str) -> tuple[pydantic.TypeAdapter[Any], str]:
    """Returns a parser from JSON to the function's keyword arguments, and their schema."""
    parameters = []
    for name, parameter in function.parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise StartupError(
                f"{place}: the parameter {name!r} is {parameter.kind.description}, "
                "but the model passes each argument by its own name"
            )
        try:
            annotation = function.annotation(parameter)
        except Exception as error:
            raise StartupError(f"{place}: the type of {name!r}: {describe(error)}") from None
        parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation))

    # Pydantic validates a function by calling it, so it gets a stand-in with the same signature.
    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    stand_in: Any = collect
    stand_in.__signature__ = inspect.Signature(parameters)
    stand_in.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    try:
        parser = pydantic.TypeAdapter[Any](stand_in)
        schema = parser.json_schema(schema_generator=_Untitled)
        return parser, msgspec.json.encode(schema).decode()
    except Exception as error:
        # What follows the first sentence is advice for those who call Pydantic themselves.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise StartupError(f"{place}: a parameter's type has no JSON Schema: {cause}") from None


def _problems(error: BaseException) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return describe(error)
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.errors()[:_MAX_PROBLEMS]
    )
