"""Replays recordings, turn by turn, and gathers the report."""

import asyncio
import contextlib
import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import grpc
from msgspec.structs import replace

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config, provider_of
from sojourn_server.config.fields import Function
from sojourn_server.core import overrides
from sojourn_server.errors import Fault, StartupError
from sojourn_server.replay import comparison, judges, places, recording, setting, turns, workers
from sojourn_server.replay.errors import ReplayError
from sojourn_server.replay.matching import Ignored
from sojourn_server.replay.player import Player, Stuck, Take
from sojourn_server.replay.recording import Recording
from sojourn_server.replay.report import Difference, Report, TurnReport
from sojourn_server.replay.sandbox import Sandbox, without_hosted_tools
from sojourn_server.replay.turns import Turn
from sojourn_server.text import quoted

MAX_JOBS = 64
_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    model: str | None = None
    judge: Function = None
    judge_model: str | None = None
    criteria: str | None = None
    ignore: Sequence[str] = ()
    turns: Collection[int] = ()
    workers: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    tenant: str | None = None
    jobs: int = 1
    allow_skips: bool = False

    def __post_init__(self) -> None:
        for name in ("model", "judge", "judge_model", "criteria", "tenant"):
            # An unset variable in a script would otherwise turn a check off.
            if getattr(self, name) == "":
                raise ReplayError(f"{name} is empty: give it a value, or leave it out")
        if self.criteria and not self.judge_model:
            raise ReplayError("criteria are for a model that judges: name one")
        if not 1 <= self.jobs <= MAX_JOBS:
            raise ReplayError(f"jobs must be from 1 to {MAX_JOBS}")


class Session(NamedTuple):
    recording: Recording
    turns: list[Turn]


async def read(file: Path | IO[bytes], name: str) -> Session:
    try:
        with file.open("rb") if isinstance(file, Path) else contextlib.nullcontext(file) as opened:
            source = await recording.read(opened)
        return Session(source, turns.read(source))
    except OSError as error:
        raise ReplayError(f"cannot read {name}: {error.strerror}") from None
    except Fault as fault:
        raise ReplayError(f"{name}: {fault.message}") from None


async def replay(
    sessions: Sequence[Session],
    config: Config,
    options: Options,
    tell: Callable[[TurnReport], None] = lambda _: None,
) -> Report:
    """`tell` gets each turn's report as soon as those before it are ready."""
    if not sessions:
        raise ReplayError("there is no recording to replay")
    for number in options.turns:
        if not any(turn.number == number for session in sessions for turn in session.turns):
            raise ReplayError(f"no recording has a turn {number} to replay")
    try:
        return await _Run(config, options).all(sessions, tell)
    except StartupError as error:
        raise ReplayError(str(error)) from None


class _Run:
    def __init__(self, config: Config, options: Options) -> None:
        self._options = options
        self._config = _adapted(config, options)
        self._hosted_tools = {name: agent.hosted_tools for name, agent in config.agents.items()}
        self._places = [given] if isinstance(given := options.ignore, str) else list(given)
        self._ignored = Ignored(self._places)
        self._judge = options.judge and judges.FunctionJudge(options.judge, config.folder)
        self._sandbox = Sandbox(options.tenant or _only_tenant(config))
        self._report = Report(allow_skips=options.allow_skips)

    async def all(self, sessions: Sequence[Session], tell: Callable[[TurnReport], None]) -> Report:
        offers = {
            name: workers.definitions(name, sources, self._config.folder)
            for name, sources in self._options.workers.items()
        }
        running = deque[asyncio.Task[list[TurnReport]]]()

        async def take_oldest() -> None:
            for report in await running[0]:
                self._report.turns.append(report)
                tell(report)
            running.popleft()

        async with self._sandbox.running(self._config, offers):
            recorded = (turn for session in sessions for turn in session.turns)
            places.check(self._places, self._sandbox.policy, recorded)
            try:
                for session in sessions:
                    for group in _groups(session.turns, self._options.turns):
                        running.append(asyncio.create_task(self._group(session.recording, group)))
                        if len(running) == self._options.jobs:
                            await take_oldest()
                while running:
                    await take_oldest()
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)
        return self._report

    async def _group(self, source: Recording, group: list[Turn]) -> list[TurnReport]:
        if not group:
            return [
                TurnReport(source.session_id, 0, skipped="it has no turn that a model answered")
            ]
        reports = {turn: _begun(source, turn) for turn in group}
        if not group[0].obstacle:
            takes = [Take.of(turn, self._ignored) for turn in group if not turn.obstacle]
            await self._play(source, takes, reports)
        return list(reports.values())

    async def _play(
        self, source: Recording, takes: list[Take], reports: Mapping[Turn, TurnReport]
    ) -> None:
        first = takes[0].recorded
        creation, options = self._setting(source, first, reports[first].notes)
        player = Player(self._sandbox, source, takes, options, self._options.secrets)
        try:
            await player.play(creation)
        except (Stuck, grpc.aio.AioRpcError) as error:
            for take in takes:
                _note_failure(reports[take.recorded], error)
            return
        for take in takes:
            report = reports[take.recorded]
            if take.replayed is None:
                detail = "the background call whose outcome began this turn was not made"
                report.differences.append(Difference("outcome", detail))
                continue
            if _differs_as_a_child(first, take.replayed):
                report.skipped = "a subagent waits for a background tool, and its replay cannot"
                continue
            comparison.compare(report, take.recorded, take.replayed, take.matcher, self._ignored)
            if not (report.error or take.recorded.was_cut_short):
                await self._ask_judges(report, take.recorded, creation)

    def _setting(
        self, source: Recording, turn: Turn, notes: list[str]
    ) -> tuple[pb.CreateSessionRequest, pb.TurnOptions]:
        assert turn.settings and turn.earlier
        creation = pb.CreateSessionRequest(
            agent=turn.settings.agent(self._sandbox.policy),
            metadata=turn.settings.metadata,
            owner=turn.settings.owner,
            history=setting.history(source, turn.earlier),
        )
        options = copy.deepcopy(turn.queued.turn_queued.options)
        if self._options.model:
            creation.agent.profile.ClearField("model")
            options.profile.ClearField("model")
        own = {field.name for field, _ in options.profile.ListFields()}
        if own := own.union(overrides.settings_of(creation.agent)):
            notes.append(f"Its client's settings hide the config's: {', '.join(sorted(own))}.")
        if hosted := self._hosted_tools.get(creation.agent.name):
            notes.append(f"It ran without the provider's own tools: {', '.join(hosted)}.")
        return creation, options

    async def _ask_judges(
        self, report: TurnReport, turn: Turn, creation: pb.CreateSessionRequest
    ) -> None:
        objections = []
        try:
            if self._judge:
                objections.append(await self._judge.objection(report))
            if self._options.judge_model:
                said = [report.message, *(steer.message.text for steer in turn.steers)]
                spent = self._report.judge_usage
                objections.append(
                    await judges.model_objection(self._sandbox, report, said, creation, spent)
                )
        except judges.NoVerdict as error:
            report.error = f"the judge failed: {error}"
        report.judged = bool(objections) and not report.error
        report.differences += (Difference("judge", each) for each in objections if each)


def _differs_as_a_child(recorded: Turn, replayed: Turn) -> bool:
    is_child = recorded.settings is not None and recorded.settings.is_child
    return is_child and any(call.background for call in replayed.calls)


def _groups(recorded: list[Turn], chosen: Collection[int]) -> Iterator[list[Turn]]:
    """Each client's turn, with the turns that its background calls led to."""
    groups: dict[Turn, list[Turn]] = {}
    group_of: dict[Turn, list[Turn]] = {}
    for turn in recorded:
        group_of[turn] = group_of[turn.origin] if turn.origin else groups.setdefault(turn, [])
        group_of[turn].append(turn)
    for group in groups.values() or [[]]:
        if not chosen or any(turn.number in chosen for turn in group):
            yield group


def _begun(source: Recording, turn: Turn) -> TurnReport:
    message, recorded = turn.queued.turn_queued.input.text, comparison.side_of(turn)
    report = TurnReport(source.session_id, turn.number, message, recorded, skipped=turn.obstacle)
    if turn.obstacle:
        return report
    report.notes += turn.notes
    if turn.was_cut_short:
        report.notes.append(
            f"It was {recorded.outcome}, so only its calls until then are compared."
        )
    if turn.origin and turn.origin.number != turn.number - 1:
        report.notes.append(f"It is replayed straight after turn {turn.origin.number}.")
    if turn.settings and turn.settings.unattributed:
        report.notes.append("Release 0.1.0 did not record a client's overrides, so none are kept.")
    if turn.blocked_steers:
        report.notes.append("A steer that was blocked is left out.")
    return report


def _note_failure(report: TurnReport, error: Stuck | grpc.aio.AioRpcError) -> None:
    if isinstance(error, Stuck):
        report.error = str(error)
    elif error.code() in _REFUSALS:
        report.error = f"the server refuses it under the present config: {error.details()}"
    else:
        report.error = f"the private server failed: {error.details()}"


def _adapted(config: Config, options: Options) -> Config:
    for model in filter(None, (options.model, options.judge_model)):
        if provider_of(model) not in config.providers or not model.partition(":")[2]:
            known = ", ".join(sorted(config.providers))
            raise ReplayError(f"write {quoted(model)} as PROVIDER:MODEL with one of {known}")
    agents = dict((config := without_hosted_tools(config)).agents)
    if options.model:
        agents = {name: _with_model(agent, options.model) for name, agent in agents.items()}
    if options.judge_model:
        agents[judges.AGENT] = judges.judging_agent(options.judge_model, options.criteria)
    return replace(config, agents=agents)


def _with_model(agent: Agent, model: str) -> Agent:
    """No fallback stays, since it would pass the test in that model's place."""
    extra_body = agent.extra_body if provider_of(agent.model) == provider_of(model) else {}
    return replace(agent, model=model, fallback_models=(), extra_body=extra_body)


def _only_tenant(config: Config) -> str:
    tenants = {token.tenant for token in config.tokens.values()}
    if config.jwt and config.jwt.default_tenant and not tenants:
        return config.jwt.default_tenant
    return tenants.pop() if len(tenants) == 1 else "default"
