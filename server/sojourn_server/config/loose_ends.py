"""Finds the names of a config that lead nowhere, which are slips even where a server starts."""

import difflib
import re
from collections.abc import Collection, Iterator

from sojourn_server.config.settings import Config

_INPUT_NAME = re.compile(r"\{inputs\.([^.{}]+)[^{}]*\}")


def loose_ends(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the place and the problem of each."""
    # A JWT can name any tenant.
    tenants = {token.tenant for token in config.tokens.values()} or {"default"}
    for name in () if config.jwt else config.tenants:
        if name not in tenants:
            yield f"tenants.{name}", f"no token has this tenant{_nearest(name, tenants)}"
    for name in (config.jwt and config.jwt.user_agents) or ():
        if name not in config.agents:
            yield "jwt.user_agents", f"there is no agent {name!r}{_nearest(name, config.agents)}"
    listed = {tool for agent in config.agents.values() for tool in agent.tools}
    steps = (step for workflow in config.workflows.values() for step in workflow.steps.values())
    listed |= {step.tool.partition(".")[0] for step in steps}
    yield from _placeholders(config)
    for kind in ("tools", "mcp", "workers"):
        for name in getattr(config, kind):
            if name not in listed:
                yield f"{kind}.{name}", "no agent has it in its `tools`, so no model is offered it"


def _placeholders(config: Config) -> Iterator[tuple[str, str]]:
    """Braces that name nothing stay as they are, which is seldom what these were meant to do."""
    for title, workflow in config.workflows.items():
        for name, step in workflow.steps.items():
            checks = [config.checks[check] for check in step.checks if check in config.checks]
            texts = [step.task, step.cwd, *step.command]
            texts += (text for each in checks for text in (each.approval, each.cwd, *each.command))
            for field in dict.fromkeys(_INPUT_NAME.findall("\n".join(texts))):
                if field not in step.input_names and not any(field in c.evidence for c in checks):
                    problem = f"{{inputs.{field}}} names none of its inputs, and stays as it is"
                    yield (
                        f"workflows.{title}.steps.{name}",
                        problem + _nearest(field, step.input_names),
                    )


def _nearest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f" (the nearest is {close[0]!r})" if close else ""
