"""The private server of a replay: the real machine and the real models, and no way to run a tool.

Three things make that so, and each lists what is let in, so that whatever is added later stays out:

- Its config has only the sections that shape a turn. Its store is temporary, and it has no
  workflow, planner or tool that a provider would run.
- Its policy makes the tools of workers, clients and subagents into tools of the server.
- Its table of runners gives every tool of the server to the recording.
"""

import contextlib
import dataclasses
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import grpc
from msgspec.structs import replace

from sojourn import forks
from sojourn import v1 as pb
from sojourn.v1.service_pb2_grpc import SessionServiceStub
from sojourn_server import assembly
from sojourn_server.config import Agent, Config, hosted
from sojourn_server.config.access import Token
from sojourn_server.config.files import Stamps
from sojourn_server.config.origin import Origin
from sojourn_server.config.tenancy import for_tenant
from sojourn_server.config.tools import ToolSection
from sojourn_server.config.workflows import Step, Workflow
from sojourn_server.core.calls.dispatch import RunTool
from sojourn_server.core.calls.guards import JudgeCall, JudgeMessage
from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.policy import Policy, ToolRule
from sojourn_server.core.state import State
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.effects.code import UserCode
from sojourn_server.effects.runners import Runners, runners
from sojourn_server.effects.scene import Scene
from sojourn_server.errors import Fault
from sojourn_server.replay.errors import ReplayError
from sojourn_server.text import quoted

MAX_PATIENCE = 60
"""The most seconds for which a replayed turn waits out a provider's outage."""
READERS = ("read_result", "load_skill")
"""These read only the replay's own journal and the config's skills. No section can take a name."""

_LIVE_EFFECTS = (ModelCall, Summarise, JudgeMessage, JudgeCall)
_RUN_BY_THE_MACHINE = ("handoff", "user")
_S = TypeVar("_S", bound=ToolSection)


class _Policy(Policy):
    def _tools_of(self, state: State) -> dict[str, ToolRule]:
        return {
            name: rule
            if rule.runner in ("server", *_RUN_BY_THE_MACHINE)
            else dataclasses.replace(rule, runner="server")
            for name, rule in super()._tools_of(state).items()
        }

    def models(self, state: State, chosen: str) -> list[str]:
        """A fallback would pass the test in the place of a model that does not work."""
        return super().models(state, chosen)[:1]


class Sandbox:
    _code: UserCode
    _stub: Any

    def __init__(self, tenant: str) -> None:
        self.answers: dict[str, Callable[[RunTool], pb.ToolResult]] = {}
        """By session, what gives its calls their results."""
        self._tenant = tenant
        self._token = secrets.token_urlsafe()

    @property
    def policy(self) -> Policy:
        return self._code.policy().for_tenant(self._tenant)

    def call(self, method: str, request: object) -> Any:
        """Begins an RPC."""
        headers = [("authorization", f"Bearer {self._token}")]
        return getattr(self._stub, method)(request, metadata=headers)

    @contextlib.asynccontextmanager
    async def running(
        self, config: Config, workers: Mapping[str, Sequence[pb.ToolDefinition]]
    ) -> AsyncIterator[None]:
        """`workers` has the tools that each section's workers would offer."""
        forks.leave_grpc_behind()
        variable = f"SOJOURN_REPLAY_{secrets.token_hex(8).upper()}"
        token = Token(variable, self._tenant, ("chat", "review", "configure", "admin"))
        async with contextlib.AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sojourn-"))
            private = _private(without_hosted_tools(config), Path(folder, "replay.db"), token)
            os.environ[variable] = self._token
            try:
                started = await assembly.start(
                    private, Origin(private, {}), Stamps(), stack, make_runners=self._runners
                )
            finally:
                del os.environ[variable]
            self._code = started.generations.current.code
            self._code.recast_policy(_Policy)
            for name, tools in workers.items():
                self._offer(private, name, tools)
            options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
            channel = grpc.aio.insecure_channel(started.address, options)
            self._stub = SessionServiceStub(await stack.enter_async_context(channel))
            yield

    def _runners(self, *parts: Any) -> Runners:
        live = runners(*parts)

        async def answer(effect: RunTool, scene: Scene) -> object:
            if effect.call.name in READERS:
                return await live[RunTool](effect, scene)
            return self.answers[effect.context.session_id](effect)

        return {RunTool: answer, **{kind: live[kind] for kind in _LIVE_EFFECTS}}

    def _offer(self, config: Config, name: str, tools: Sequence[pb.ToolDefinition]) -> None:
        if name not in config.workers:
            raise ReplayError(f"the config has no section of workers named {quoted(name)}")
        try:
            self._code.check_offer(name, tools)
        except Fault as fault:
            raise ReplayError(f"workers.{name}: {fault.message}") from None
        self._code.workers.take(name, tools)


def _private(config: Config, store: Path, token: Token) -> Config:
    known = for_tenant(config, token.tenant).agents
    return Config(
        listen="127.0.0.1:0",
        store=str(store),
        announce=False,
        shutdown_grace=0,
        tokens={"replay": token},
        folder=config.folder,
        max_memory_mib=config.max_memory_mib,
        lifespan=config.lifespan,
        prices=config.prices,
        providers=config.providers,
        agents={
            name: replace(
                agent,
                patience=min(agent.patience, MAX_PATIENCE),
                workflows=known[name].workflows if name in known else (),
            )
            for name, agent in config.agents.items()
        },
        workflows={
            workflow: _as_a_tool_only(config.workflows[workflow], name, agent)
            for name, agent in known.items()
            for workflow in agent.workflows
        },
        tools=_needing_no_secrets(config.tools),
        mcp=_needing_no_secrets(config.mcp),
        workers={
            name: replace(section, tokens=())
            for name, section in _needing_no_secrets(config.workers).items()
        },
    )


def _as_a_tool_only(workflow: Workflow, name: str, agent: Agent) -> Workflow:
    """It has what a model is told of it, and none of its steps or providers."""
    return Workflow(
        steps={"never": Step(participant=name, task="It never runs.")},
        input_schema=workflow.input_schema,
        description=workflow.description,
        background=workflow.background,
        tenants=agent.tenants,
    )


def without_hosted_tools(config: Config) -> Config:
    providers = {
        name: replace(provider, extra_body=hosted.only(provider.extra_body, ()))
        for name, provider in config.providers.items()
    }
    agents = {name: _own_tools_only(agent) for name, agent in config.agents.items()}
    return replace(config, providers=providers, agents=agents)


def _own_tools_only(agent: Agent) -> Agent:
    return replace(
        agent,
        extra_body=hosted.only(agent.extra_body, ()),
        extra_body_for={name: hosted.only(body, ()) for name, body in agent.extra_body_for.items()},
        unguarded_tools=(),
    )


def _needing_no_secrets(sections: Mapping[str, _S]) -> dict[str, _S]:
    return {name: replace(section, secrets=None) for name, section in sections.items()}
