"""Finds the names of a config that lead nowhere, which are slips even where a server starts."""

from collections.abc import Iterator

from sojourn_server.config.mistakes import nearest
from sojourn_server.config.settings import Config
from sojourn_server.config.slips import slips


def idle_limits(config: Config) -> Iterator[tuple[str, str]]:
    """The tenants' sections that bind nobody. A JWT can name any tenant."""
    tenants = {token.tenant for token in config.tokens.values()} or {"default"}
    for name in () if config.jwt else config.tenants:
        if name not in tenants:
            yield f"tenants.{name}", f"no token has this tenant{nearest(name, tenants)}"


def loose_ends(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the place and the problem of each."""
    yield from idle_limits(config)
    for name in (config.jwt and config.jwt.user_agents) or ():
        if name not in config.agents:
            yield "jwt.user_agents", f"there is no agent {name!r}{nearest(name, config.agents)}"
    listed = {tool for agent in config.agents.values() for tool in agent.tools}
    steps = (step for workflow in config.workflows.values() for step in workflow.steps.values())
    listed |= {step.tool.partition(".")[0] for step in steps}
    for title, workflow in config.workflows.items():
        for name, step in workflow.steps.items():
            for slip in dict.fromkeys(slips(config, workflow, step)):
                yield f"workflows.{title}.steps.{name}", slip
    for kind in ("tools", "mcp", "workers"):
        for name in getattr(config, kind):
            if name not in listed:
                yield f"{kind}.{name}", "no agent has it in its `tools`, so no model is offered it"
