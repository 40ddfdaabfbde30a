"""Makes a tool of each workflow step that is a function or a command."""

import re
from typing import Any

from sojourn import v1 as pb
from sojourn.adapter.values import Reading, Writer, as_text
from sojourn.text import spellings, without_values
from sojourn_server.config import Config, faults
from sojourn_server.config.commands import instance_name, with_instance
from sojourn_server.config.workflows import Step, tool_of_step
from sojourn_server.core import schemas
from sojourn_server.core.workflows import placeholders, programs
from sojourn_server.core.workflows.calls import MAX_OUTPUT_BYTES
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Context
from sojourn_server.providers.builtin.folders import fixed_folder, working_folder
from sojourn_server.providers.builtin.processes import Ended, Runner, ending
from sojourn_server.providers.results import Trouble
from sojourn_server.providers.sections import named_in_errors
from sojourn_server.tools import results
from sojourn_server.tools.python import python_tool, under_rules
from sojourn_server.tools.secrets import Secrets
from sojourn_server.tools.stragglers import Stragglers
from sojourn_server.tools.threads import Threads
from sojourn_server.tools.tool import Tool

_SHOWN_CHARACTERS = 3500


def step_tools(config: Config, stragglers: Stragglers) -> dict[str, Tool]:
    tools = {}
    for title, workflow in config.workflows.items():
        for step_name, step in workflow.steps.items():
            name, place = tool_of_step(title, step_name), f"workflows.{title}.steps.{step_name}"
            with faults.apart(), named_in_errors(place):
                if step.command:
                    definition = pb.ToolDefinition(name=name, parameters_json='{"type":"object"}')
                    run = _Command(config, step).run
                    tools[name] = under_rules(definition, run, place, step, config.folder)
                elif step.python is not None:
                    given = config.folder, stragglers, Threads(name), _as_json
                    tools[name] = python_tool(name, place, step, *given)
                    check_inputs(place, step, tools[name].definition)
    return tools


def check_inputs(place: str, step: Step, definition: pb.ToolDefinition) -> None:
    """Refuses a step whose inputs could never be its tool's arguments."""
    schema, given = schemas.parse(definition.parameters_json), step.input_names
    taken = schema.get("properties", {})
    if schema.get("additionalProperties") is False:
        for name in (name for name in given if name not in taken):
            takes = ", ".join(taken) or "none"
            raise StartupError(
                f"{place}: it has the input {name!r}, but its parameters are: {takes}"
            )
    for name in (name for name in schema.get("required", ()) if name not in given):
        raise StartupError(f"{place}: nothing gives the parameter {name!r}: add inputs.{name}")


def _as_json(value: Any, reading: Reading) -> pb.ToolResult:
    """A model can make do with part of a value, but a later step would take it for the whole."""
    written = (writer := Writer(reading)).plain(value)
    if lost := writer.gaps or (["a file"] if writer.files else []):
        return results.failed(f"It ran, but what it returned is not JSON: it holds {lost[0]}.")
    return results.result([as_text(written, large=writer.is_large)])


class _Command:
    def __init__(self, config: Config, step: Step) -> None:
        self._config, self._step, self._secrets = config, step, Secrets()
        self._env = self._secrets.env(step)
        self._runner = Runner(fixed_folder(config, step.cwd), MAX_OUTPUT_BYTES + 1, merge=False)
        for name in step.secrets or ():
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise ValueError(f"secrets: {name!r} is no name for an environment variable")

    async def run(self, arguments_json: str, context: Context) -> pb.ToolResult:
        step, arguments = self._step, schemas.parse(arguments_json)
        look_up = programs.among(step, arguments)
        named = with_instance(step.command, instance_name(context.tenant, context.session_id))
        secrets = {name: context.secrets[name] for name in step.secrets or ()}
        own = {"SOJOURN_INSTANCE": context.session_id}
        own["SOJOURN_IDEMPOTENCY_KEY"] = context.idempotency_key
        try:
            command = placeholders.fill_command(named, look_up)
            cwd = working_folder(self._config, step.cwd, look_up, context)
            env, stdin = self._env | secrets | own, schemas.as_json(arguments)
            ended = await self._runner.run(command, env, stdin, cwd, step.timeout)
        except (placeholders.Unfit, Trouble) as error:
            return results.failed(f"Not run: {error}.")
        return self._result(ended, spellings(secrets.values()))

    def _result(self, ended: Ended, secrets: list[str]) -> pb.ToolResult:
        def text(data: bytes) -> str:
            return without_values(self._secrets.hide(data.decode(errors="replace")), secrets)

        if ended.status == 0 and len(ended.output) > MAX_OUTPUT_BYTES:
            return results.failed("It ran, but its output is larger than 4 MiB.")
        if ended.status == 0:
            try:
                ended.output.decode()
            except UnicodeDecodeError as error:
                problem = f"its output is not UTF-8 at byte {error.start}"
                return results.failed(f"It ran, but {problem}: convert it, or write it to a file.")
            return results.result([re.sub(r"\r?\n\Z", "", text(ended.output))])
        how = ending(ended.status, self._step.timeout)
        if ended.status is None:
            return results.unknown(how)
        tails = (text(data).strip()[-_SHOWN_CHARACTERS:] for data in (ended.output, ended.errors))
        return results.failed("\n".join([f"{self._step.command[0]} {how}.", *filter(None, tails)]))
