"""Agents, providers and workflows that are bound to tenants, by their key `tenants`."""

import copy
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec.structs import force_setattr, replace

from sojourn_server.config import faults
from sojourn_server.config.agents import Agent, provider_of
from sojourn_server.config.fields import Bindable
from sojourn_server.config.settings import Config

_B = TypeVar("_B", bound=Bindable)


def for_tenant(config: Config, tenant: str) -> Config:
    """The config as one tenant knows it. Nothing in it leads to a section of another tenant."""
    if not config.bound_tenants:
        return config
    # A new Config would be checked again, against tokens that are for other tenants.
    view = copy.copy(config)
    for key in ("providers", "workflows", "agents"):
        force_setattr(view, key, _serving(getattr(config, key), tenant))
    view.agents.update({name: _pruned(view, agent) for name, agent in view.agents.items()})
    return view


def _serving(sections: Mapping[str, _B], tenant: str) -> dict[str, _B]:
    return {name: section for name, section in sections.items() if section.serves(tenant)}


def _pruned(view: Config, agent: Agent) -> Agent:
    agent = replace(
        agent,
        subagents=tuple(name for name in agent.subagents if name in view.agents),
        workflows=tuple(name for name in agent.workflows if name in view.workflows),
        handoffs=tuple(name for name in agent.handoffs if name in view.agents),
        providers=tuple(name for name in agent.providers if name in view.providers),
        fallback_models=tuple(m for m in agent.fallback_models if provider_of(m) in view.providers),
    )
    return replace(agent, hosted_tools=view.hosted_tools_of(agent))


def check(config: Config) -> None:
    """Reports each binding that leaves a tenant without something that it needs."""
    providers = {f"providers.{name}": each for name, each in config.providers.items()}
    agents = {f"agents.{name}": each for name, each in config.agents.items()}
    workflows = {f"workflows.{name}": each for name, each in config.workflows.items()}
    sections: dict[str, Bindable] = {**providers, **agents, **workflows}
    for place, section in sections.items():
        _check_names(config, place, section.tenants or ())
    for name, webhook in config.webhooks.items():
        _check_names(config, f"webhooks.{name}", webhook.tenants or ())
    for place, agent in agents.items():
        _check_needed(sections, place, f"providers.{provider_of(agent.model)}")
        others = [f"agents.{name}" for name in (*agent.subagents, *agent.handoffs)]
        others += [f"workflows.{name}" for name in agent.workflows]
        for other in others + [f"providers.{name}" for name in sorted(agent.allowed_providers)]:
            if agent.tenants and not any(map(sections[other].serves, agent.tenants)):
                faults.report(f"{place}: it names [{other}], which is for none of its tenants")
    for place, workflow in workflows.items():
        for agent_name in workflow.agents.values():
            _check_needed(sections, place, f"agents.{agent_name}")
        for step in workflow.steps.values():
            for name in step.checks:
                judge = f"providers.{provider_of(config.checks[name].judge)}"
                if judge in sections:
                    _check_needed(sections, place, judge)
    for name, token in config.tokens.items():
        for other in (f"agents.{agent}" for agent in token.agents or ()):
            if other in sections and not sections[other].serves(token.tenant):
                faults.report(f"tokens.{name}: [{other}] is not for its tenant {token.tenant!r}")


def _check_names(config: Config, place: str, tenants: Iterable[str]) -> None:
    """A JWT can name any tenant, so only a server without them knows them all."""
    known = {token.tenant for token in config.tokens.values()} or {"default"}
    for tenant in () if config.jwt else tenants:
        if tenant not in known and tenant not in config.tenants:
            faults.report(
                f"{place}: no token and no [tenants.NAME] section has the tenant {tenant!r}"
            )


def _check_needed(sections: Mapping[str, Bindable], place: str, needed: str) -> None:
    own, served = sections[place].tenants, sections[needed].tenants
    if served and not (own and {*own} <= {*served}):
        listed = ", ".join(f'"{tenant}"' for tenant in served)
        faults.report(
            f"{place}: it needs [{needed}], which is only for some tenants. "
            f"Give it tenants = [{listed}], or fewer"
        )
