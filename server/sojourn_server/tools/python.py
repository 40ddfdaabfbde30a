"""Runs a Python function as a tool, within the limits of its config section."""

import asyncio
from dataclasses import replace
from types import MappingProxyType

from sojourn import adapter
from sojourn import v1 as pb
from sojourn.adapter.calls import Write
from sojourn_server.config import resolve
from sojourn_server.config.tools import PythonTool, ToolSection
from sojourn_server.config.workflows import Step
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.tools import results
from sojourn_server.tools.review import Review
from sojourn_server.tools.stragglers import Straggler, Stragglers
from sojourn_server.tools.threads import Threads
from sojourn_server.tools.tool import Run, Tool


def python_tool(
    name: str,
    place: str,
    section: PythonTool | Step,
    folder: str,
    stragglers: Stragglers,
    threads: Threads,
    write: Write = adapter.result_of,
) -> Tool:
    """`place` names the section, for errors. `write` makes a result of what is returned."""
    try:
        function = adapter.Function(resolve(section.python, folder, f"{place}.python"), name)
    except TypeError as error:
        raise StartupError(f"{place}.python: {error}") from None

    async def run(arguments_json: str, context: Context) -> pb.ToolResult:
        if section.secrets is not None:
            listed = {
                key: value for key, value in context.secrets.items() if key in section.secrets
            }
            context = replace(context, secrets=MappingProxyType(listed))
        call = adapter.Call(function, arguments_json, context, threads.run, write)

        def give_up() -> None:
            call.cancel()
            stragglers.add(context, Straggler(name, call.task, section.alone, section.timeout))

        try:
            async with asyncio.timeout(section.timeout):
                return await call.result
        except asyncio.CancelledError:
            give_up()
            raise
        except TimeoutError:
            give_up()
        if call.began:
            return results.unknown(f"timed out after {section.timeout:g} s")
        return results.failed(
            f"Not run: earlier calls kept all of its threads for {section.timeout:g} s."
        )

    definition = pb.ToolDefinition(
        name=name, description=function.description, parameters_json=function.parameters_json
    )
    return under_rules(definition, run, place, section, folder)


def under_rules(
    definition: pb.ToolDefinition, run: Run, place: str, section: ToolSection, folder: str
) -> Tool:
    name = definition.name
    return Tool(
        definition,
        run,
        source=name,
        review=section.review == "always",
        review_if=Review(section.review, folder, f"{place}.review").predicate(name),
        review_timeout=section.review_timeout,
        on_crash=section.on_crash,
        alone=section.alone,
        secrets=section.secrets,
    )
