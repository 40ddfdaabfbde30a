"""The config as a whole, and the checks between its sections."""

import functools
import math
import re
from pathlib import Path
from typing import Any

from msgspec import field
from msgspec.structs import force_setattr, replace

from sojourn_server.config import faults, hosted
from sojourn_server.config.access import (
    DEFAULT_STORED_BYTES,
    USER_PART,
    USER_STORED_BYTES,
    Jwt,
    Limits,
    Tls,
    Token,
)
from sojourn_server.config.agents import Agent, provider_of
from sojourn_server.config.bindings import Check, Evidence
from sojourn_server.config.credentials import Credential, Marker, credentials_in
from sojourn_server.config.fields import (
    ASK_USER_NAME,
    RESERVED_NAMES,
    TOOL_NAME,
    Count,
    Function,
    Seconds,
    SecondsOrZero,
    Section,
)
from sojourn_server.config.prices import Price
from sojourn_server.config.providers import Provider
from sojourn_server.config.telemetry import Telemetry, retention_seconds
from sojourn_server.config.tools import McpServer, PythonTool, ToolSection, Worker
from sojourn_server.config.webhooks import Webhook
from sojourn_server.config.workflows import Workflow

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")


class Planner(Section, frozen=True):
    python: Function


class Config(Section, frozen=True, dict=True):
    listen: str = "127.0.0.1:50051"
    http: str = ""
    http_origins: tuple[str, ...] = ()
    allow_unauthenticated: bool = False
    advertise: str = ""
    tls: Tls | None = None
    lease: Seconds = 10
    store: str = "sojourn.db"
    hibernate_after: SecondsOrZero = 30
    shutdown_grace: SecondsOrZero = 10
    lifespan: tuple[Function, ...] = ()
    scheduler: bool = True
    recover: bool = True
    announce: bool = True
    send_webhooks: bool = True
    max_resident_sessions: Count = 10_000
    max_memory_mib: Count = 768
    max_waking_sessions: Count = 64
    max_queued_turns: Count = 100
    max_running_turns: Count = 5000
    max_streams: Count = 20_000
    retention: Any = None  # This is a duration with its unit.
    telemetry: Telemetry = field(default_factory=Telemetry)
    providers: dict[str, Provider] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)
    agents: dict[str, Agent] = field(default_factory=dict)
    tools: dict[str, PythonTool] = field(default_factory=dict)
    mcp: dict[str, McpServer] = field(default_factory=dict)
    workers: dict[str, Worker] = field(default_factory=dict)
    planners: dict[str, Planner] = field(default_factory=dict)
    workflows: dict[str, Workflow] = field(default_factory=dict)
    checks: dict[str, Check] = field(default_factory=dict)
    evidence: dict[str, Evidence] = field(default_factory=dict)
    webhooks: dict[str, Webhook] = field(default_factory=dict)
    tokens: dict[str, Token] = field(default_factory=dict)
    jwt: Jwt | None = None
    tenant_defaults: Limits = field(default_factory=Limits)
    tenants: dict[str, Limits] = field(default_factory=dict)
    # Relative paths and imports start from here, which is the config file's folder.
    folder: str = "."

    def __post_init__(self) -> None:
        if "\0" in self.store:
            faults.report("store must not hold a NUL character")
        if re.search(r"\b(host|dbname|user|service|password)=\S* +\w+=", self.store):
            # It would otherwise name a new SQLite file, password and all.
            faults.report("store must give PostgreSQL as a URL: postgresql://USER@HOST/DATABASE")
        self._check_addresses()
        if self.retention is not None:
            retention_seconds(self.retention)
        for name in self.tools.keys() & self.mcp.keys():
            faults.report(f"{name!r} names both a tool and an MCP server")
        for model in self.prices:
            if provider_of(model) not in self.providers or model.endswith(":"):
                faults.report(
                    f"prices.{model!r}: name a provider, or one of its models as PROVIDER:MODEL"
                )
        for name, worker in self.workers.items():
            with faults.apart():
                self._check_worker(name, worker)
        self._mark_credentials()
        for name, agent in self.agents.items():
            self._check_agent(f"agents.{name}", agent)
            with faults.apart():
                self.agents[name] = self._with_hosted_tools(f"agents.{name}", agent)
        for name in self.checks.keys() & self.evidence.keys():
            faults.report(f"{name!r} names both a check and an evidence provider")
        for name, check in self.checks.items():
            for other in (other for other in check.evidence if other not in self.evidence):
                faults.report(f"checks.{name}.evidence: there is no [evidence.{other}] section")
        for name, workflow in self.workflows.items():
            with faults.apart():
                known = self.agents, self.checks, self.evidence, self.tools
                workflow.check_names(f"workflows.{name}", *known, {*self.mcp, *self.workers})
        for name, webhook in self.webhooks.items():
            self._check_webhook(name, webhook)

    def _mark_credentials(self) -> None:
        keys = [key for provider in self.providers.values() for key in provider.known_keys()]
        marked = Marker(keys, self.path).marked
        for name, provider in self.providers.items():
            if provider.extra_body:
                body = marked(f"providers.{name}.extra_body", provider.extra_body)
                self.providers[name] = replace(provider, extra_body=body)
        for name, agent in self.agents.items():
            if agent.extra_body or agent.extra_body_for:
                place = f"agents.{name}.extra_body"
                others = {n: marked(f"{place}_for.{n}", b) for n, b in agent.extra_body_for.items()}
                body = marked(place, agent.extra_body)
                self.agents[name] = replace(agent, extra_body=body, extra_body_for=others)

    @property
    def credentials(self) -> list[Credential]:
        """Those of all request options."""
        own = [(agent.extra_body, agent.extra_body_for) for agent in self.agents.values()]
        return [*credentials_in([own, [each.extra_body for each in self.providers.values()]])]

    @property
    def tool_sections(self) -> dict[str, ToolSection]:
        """Every section that an agent can list in its `tools`."""
        return {**self.tools, **self.mcp, **self.workers}

    @property
    def cwds(self) -> set[str]:
        """Where the commands of its steps and checks run."""
        steps = (step for flow in self.workflows.values() for step in flow.steps.values())
        return {*(step.cwd for step in steps), *(check.cwd for check in self.checks.values())}

    @functools.cached_property
    def has_many_tenants(self) -> bool:
        return bool(self.jwt) or len({token.tenant for token in self.tokens.values()}) > 1

    @property
    def bound_tenants(self) -> set[str]:
        """The tenants that some agent, provider or workflow is kept to."""
        sections = (*self.agents.values(), *self.providers.values(), *self.workflows.values())
        return {tenant for section in sections for tenant in section.tenants or ()}

    def storage_quota(self, tenant: str) -> int:
        """The bytes that the tenant may store, or 0 for no limit."""
        for limits in (self.tenants.get(tenant), self.tenant_defaults):
            if limits and limits.max_stored_bytes is not None:
                return limits.max_stored_bytes
        return DEFAULT_STORED_BYTES if self.has_many_tenants else 0

    def user_storage_quota(self, tenant: str) -> int:
        """The same for each of the tenant's end users. Without JWTs there are none."""
        if not self.jwt:
            return 0
        for limits in (self.tenants.get(tenant), self.tenant_defaults):
            if limits and limits.user_max_stored_bytes is not None:
                return limits.user_max_stored_bytes
        part = math.ceil(self.storage_quota(tenant) * USER_PART)
        return min(part or USER_STORED_BYTES, USER_STORED_BYTES)

    def _check_addresses(self) -> None:
        for key in ("listen", "http") if self.http else ("listen",):
            port = re.fullmatch(r"[^/]+:(\d{1,5})", address := getattr(self, key))
            if not port or int(port[1]) > 65535:
                faults.report(f"{key} must be HOST:PORT, not {address!r}")
        origins = [each.lower().removesuffix("/") for each in self.http_origins]
        for origin in (each for each in origins if not _ORIGIN.fullmatch(each)):
            faults.report(
                f"http_origins: {origin!r} must be a scheme and a host, with no path or "
                'wildcard, as in "https://app.example.com"'
            )
        # A browser leaves out its scheme's own port.
        plain = (re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", each) for each in origins)
        force_setattr(self, "http_origins", tuple(plain))

    def _check_worker(self, name: str, worker: Worker) -> None:
        place = f"workers.{name}"
        if not TOOL_NAME.fullmatch(name) or name in {*self.tools, *self.mcp, *RESERVED_NAMES}:
            raise ValueError(f"{place}: the name must be fit for a tool, and be no other section's")
        for token in worker.tokens:
            if token not in self.tokens or "work" not in self.tokens[token].scopes:
                raise ValueError(f"{place}: there is no [tokens.{token}] with the scope work")
        if self.has_many_tenants and not worker.tokens:
            raise ValueError(
                f"{place}: a worker is given every tenant's calls, so on a server with several "
                "tenants `tokens` must name the [tokens.NAME] sections that may be one"
            )

    def _check_webhook(self, name: str, webhook: Webhook) -> None:
        if not TOOL_NAME.fullmatch(name):
            faults.report(f"webhooks.{name!r}: the name must match {TOOL_NAME.pattern}")
        for kind in ("agents", "workflows"):
            for other in getattr(webhook, kind) or ():
                if other not in getattr(self, kind):
                    faults.report(f"webhooks.{name}: there is no [{kind}.{other}] section")

    def _check_agent(self, place: str, agent: Agent) -> None:
        for model in (agent.model, *agent.fallback_models):
            if not all(model.partition(":")):
                faults.report(f"{place}: the model {model!r} is not written as PROVIDER:MODEL")
        named = sorted({*agent.allowed_providers, *agent.extra_body_for})
        for provider in (provider_of(agent.model), *named):
            if provider not in self.providers:
                known = ", ".join(sorted(self.providers))
                faults.report(f"{place}: there is no provider {provider!r}, only {known}")
        sections = self.tool_sections
        for tool in agent.tools:
            if tool not in sections and tool != ASK_USER_NAME:
                kinds = f"[tools.{tool}], [mcp.{tool}] or [workers.{tool}]"
                faults.report(f"{place}: there is no {kinds} section")
        for other in (*agent.subagents, *agent.handoffs):
            if other not in self.agents:
                faults.report(f"{place}: there is no [agents.{other}] section")
        for other in agent.subagents:
            if not TOOL_NAME.fullmatch(other) or other in {
                *sections,
                *agent.tools,
                *RESERVED_NAMES,
            }:
                faults.report(f"{place}: the subagent {other!r} needs a name fit for a new tool")
        taken = {*sections, *agent.tools, *agent.subagents, *RESERVED_NAMES}
        for name in agent.workflows:
            if name not in self.workflows:
                faults.report(f"{place}: there is no [workflows.{name}] section")
            elif not TOOL_NAME.fullmatch(name) or name in taken:
                faults.report(f"{place}: the workflow {name!r} needs a name fit for a new tool")
        if agent.workflows and agent.max_depth < 2:
            faults.report(f"{place}: a workflow and its participants need a max_depth of 2 or more")

    def hosted_tools_of(self, agent: Agent) -> tuple[str, ...]:
        bodies = [
            body
            for name in agent.allowed_providers
            for body in agent.layers(f"{name}:", self.providers[name].extra_body)
        ]
        return tuple(sorted({name for body in bodies for name in hosted.names_in(body)}))

    def _with_hosted_tools(self, place: str, agent: Agent) -> Agent:
        names = self.hosted_tools_of(agent)
        for name in agent.unguarded_tools:
            if name not in names:
                raise ValueError(
                    f"{place}: unguarded_tools names {name!r}, which is none of its hosted tools: "
                    f"{', '.join(names) or 'it has none'}"
                )
        if agent.tool_guards and not set(names) <= set(agent.unguarded_tools):
            listed = ", ".join(f'"{name}"' for name in names)
            raise ValueError(
                f"{place}: its tool_guards cannot check the tools that a provider runs itself. "
                f"Take them out of the agent's or the provider's extra_body, or accept that "
                f"with unguarded_tools = [{listed}]"
            )
        return replace(agent, hosted_tools=names)

    def path(self, relative: str) -> Path:
        return Path(self.folder, Path(relative).expanduser())
