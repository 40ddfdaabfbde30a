"""What is no fault of a config, but is likely to be a mistake."""

import os
from collections.abc import Iterator

from sojourn_server.config import Config, provider_of
from sojourn_server.config.loose_ends import idle_limits
from sojourn_server.core.policy import Policy
from sojourn_server.effects.code import UserCode


def of_config(config: Config) -> Iterator[str]:
    yield from _missing_keys(config)
    # These are no faults, or the revoking of a tenant's last token could be refused.
    yield from (f"{place}: {problem}" for place, problem in idle_limits(config))


def _missing_keys(config: Config) -> Iterator[str]:
    for name in sorted({provider_of(agent.model) for agent in config.agents.values()}):
        provider = config.providers[name]
        if provider.api_key or provider.in_cloud:
            continue
        if (variable := provider.api_key_env) and not os.environ.get(variable):
            yield f"{variable} is not set, so turns that use the provider {name} will fail"


def unknown_shown_tools(policy: Policy) -> Iterator[str]:
    """It is no error, since a client may yet declare a tool of that name."""
    for agent in policy.config.agents:
        for name in policy.unknown_shown_tools(agent):
            yield (
                f"agents.{agent}: show_tools names {name!r}, which is none of its tools: "
                "unless a client declares it, nothing is shown for it"
            )


def missing_tools(config: Config, code: UserCode) -> Iterator[str]:
    """These are logged where they are found."""
    for name, cause in code.toolbox.unlisted().items():
        yield f"mcp.{name} is unavailable, and will be tried again: {cause}"
    for name in config.mcp:
        yield from (f"mcp.{name}: {problem}" for problem in code.toolbox.problems(name))
    for agent in code.agents.values():
        yield from agent.skills.problems
