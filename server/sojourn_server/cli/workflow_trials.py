"""Tries workflows' checks, evidence and calls. It runs none that may have side effects."""

import os
import shutil
from collections.abc import AsyncIterator, Iterator

from sojourn import v1 as pb
from sojourn_server.cli.address_trials import reach
from sojourn_server.config import Config
from sojourn_server.config.bindings import Check, Evidence
from sojourn_server.config.commands import PLACEHOLDER, varies
from sojourn_server.config.workflows import Step, source_of
from sojourn_server.core.policy import Policy
from sojourn_server.core.session.spec import configured_spec
from sojourn_server.errors import StartupError
from sojourn_server.hooks import Assignment, Context
from sojourn_server.providers import Bindings, Participant, ProviderRefused, ProviderUnavailable
from sojourn_server.providers.builtin.configured import Use, uses_of
from sojourn_server.providers.steps import check_inputs

_NO_ASSIGNMENT = Assignment("", "", "", 0, "", None, {}, Context("", "default", "", 0, {}))
_FAILURES = (StartupError, ProviderRefused, ProviderUnavailable)


async def try_bindings(config: Config, bindings: Bindings) -> AsyncIterator[tuple[str, bool, str]]:
    """Yields each section's subject, whether it passed, and what was found."""
    sections: dict[str, Check | Evidence] = {**config.checks, **config.evidence}
    results, required = {}, set[str]()
    for name, section in sections.items():
        try:
            results[name] = True, await _try(config, bindings, name, section, required)
        except _FAILURES as error:
            results[name] = False, str(error)
    # Only a check that is bound, and works, can say which providers it requires.
    all_known = all(results[name][0] and not c.bind_later for name, c in config.checks.items())
    for name, (passed, detail) in results.items():
        if passed and all_known and name not in required and not any(uses_of(config, name)):
            passed, detail = False, "no workflow uses it"
        yield f"{'check' if name in config.checks else 'evidence'} {name}", passed, detail


async def _try(
    config: Config, bindings: Bindings, name: str, section: Check | Evidence, required: set[str]
) -> str:
    if section.bind_later:
        return "not tried, since the program that embeds the server binds it"
    uses = uses_of(config, name)
    pins = [await bindings.pin(name, use.settings, _participant(config, use)) for use in uses]
    for other in (other for pin in pins for other in pin.requires):
        if other not in config.checks and other not in config.evidence:
            raise StartupError(f"it requires {other!r}, which has no section")
        required.add(other)
    if section.python is not None:
        return "it loads, and is available"
    if isinstance(section, Check):
        return _check(config, section)
    return await _evidence(config, bindings, name, section)


def _participant(config: Config, use: Use) -> Participant | None:
    if not use.participant:
        return None
    given = use.workflow.participant(use.participant)
    spec = configured_spec(given.agent, config.agents[given.agent])
    return Participant(use.participant, spec, given.settings)


def _check(config: Config, section: Check) -> str:
    if section.judge:
        return f"its judge is {section.judge}"
    if not section.command:
        return "it asks a person"
    return _program(config, section)


def try_steps(config: Config, policy: Policy) -> Iterator[tuple[str, bool, str]]:
    """Yields the same for each step that is a command or a tool. A function has loaded by now."""
    for title, workflow in config.workflows.items():
        for name, step in workflow.steps.items():
            if step.command or step.tool:
                try:
                    passed, detail = True, _step(config, policy, step)
                except StartupError as error:
                    passed, detail = False, str(error)
                yield f"step {title}.{name}", passed, detail


def _step(config: Config, policy: Policy, step: Step) -> str:
    if step.command:
        return _program(config, step)
    if rule := policy.named_tool(step.tool):
        check_inputs(step.tool, step, rule.definition)
        return f"it would call {rule.definition.name}"
    if (source := step.tool.partition(".")[0]) in (*policy.unoffered, *policy.unlisted):
        return f"not tried, since {source} has not offered its tools"
    known = ", ".join(name for name, rule in policy.tools.items() if rule.source == source)
    raise StartupError(f"there is no tool {step.tool}: {source} has {known or 'none'}")


def _program(config: Config, section: Check | Step) -> str:
    program, cwd = section.command[0], config.path(section.cwd)
    if varies(section.cwd) and "/" in program and not program.startswith("/"):
        return f"not tried, since {program} lies in a folder that has a placeholder"
    path = section.env.get("PATH", os.environ.get("PATH", os.defpath))
    path = os.environ[section.env_from["PATH"]] if "PATH" in section.env_from else path
    folders = os.pathsep.join(str(cwd / folder) for folder in path.split(os.pathsep))
    if found := shutil.which(cwd / program if "/" in program else program, path=folders):
        return f"it would run {found}"
    place = f"in {cwd}" if "/" in program else "on its PATH"
    raise StartupError(f"there is no program {program!r} {place} that can be run")


async def _evidence(config: Config, bindings: Bindings, name: str, section: Evidence) -> str:
    if varies(section.git or section.root):
        return "not tried, since its folder has a placeholder"
    if section.git:
        await bindings.pin(name, {})
        return "the repository has its baseline"
    if PLACEHOLDER.search(section.url):
        return await reach(section.url.partition("{")[0])
    if varies(section.file):
        return "its root is there"
    value, _ = await bindings.acquire(pb.Pin(provider=name, pin_json="{}"), _NO_ASSIGNMENT)
    if value is not None:
        return "it was read"
    absent = f"there is no file {section.file}" if section.file else "its URL is not found"
    if step := _first_step_needing(config, name):
        raise StartupError(f"{absent}, and {step} begins with it")
    return f"{absent} yet"


def _first_step_needing(config: Config, name: str) -> str | None:
    """A later step's evidence may be made by the steps before it."""
    for title, workflow in config.workflows.items():
        for step_name, step in workflow.steps.items():
            sources = map(source_of, () if step.needs else step.inputs.values())
            if any(s[:2] == ("evidence", name) and not s.optional for s in sources):
                return f"workflows.{title}.steps.{step_name}"
    return None
