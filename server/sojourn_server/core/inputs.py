"""Everything that can happen to a session, as values that the machine takes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core import checks, commands, effects, faults, repeats, views, waits
from sojourn_server.core.authority import EVERY_SCOPE, Actor
from sojourn_server.core.calls import secrets, workers
from sojourn_server.core.delegation import exchange, pauses, ties, verdicts
from sojourn_server.core.draft import Draft
from sojourn_server.core.facts import Lookup, Parcel
from sojourn_server.core.input import Input, Request
from sojourn_server.core.loops import iterations
from sojourn_server.core.loops import workflows as loop_workflows
from sojourn_server.core.session import identity, lifecycle
from sojourn_server.core.turn import progress, replies
from sojourn_server.core.units import copied, digest
from sojourn_server.core.workflows import steps
from sojourn_server.errors import Fault, already_exists, shutting_down


@dataclass(eq=False)
class Create(Request[pb.Session]):
    """Creates the session. A repeat of the same request finds it."""

    request: pb.CreateSessionRequest
    may_create: bool = True
    """False where the request only describes a session that must exist."""
    history_digest: bytes = b""
    """It stands for the history, which later inputs bring in."""
    actor: Actor | None = None
    """Who asks, where that is a client."""

    @property
    def creates(self) -> bool:
        return self.may_create

    def look_up(self, lookup: Lookup) -> None:
        lookup.owner = lookup.owner or self.request.owner
        if self.actor and not lookup.state.last_seq:
            lookup.user = self.actor.user or lookup.user

    def decide(self, draft: Draft) -> pb.Session:
        if draft.state.last_seq and not repeats.matches(self.origin, draft.state.origin):
            raise already_exists(draft.session_id)
        self.ensure(draft)
        return views.session_view(draft.session_id, draft.state, hibernated=False)

    def ensure(self, draft: Draft) -> None:
        """Creates the session, or refuses one that exists and is somebody else's."""
        request = self.request
        if not draft.state.last_seq:
            commands.check_storage(draft, self.actor)
            lifecycle.create(draft, request, self.origin)
            return
        expected = pb.SessionIdentity(
            agent=request.agent.name, metadata=request.metadata, owner=request.owner
        )
        identity.check(draft.session_id, draft.state, expected)

    def ensure_for(self, draft: Draft, actor: Actor) -> None:
        """A session that is out of the actor's reach is not even said to differ."""
        if draft.state.last_seq:
            actor.check_reach(draft.session_id, draft.state)
        self.actor = actor
        self.ensure(draft)

    @property
    def origin(self) -> bytes:
        request = copied(self.request)
        request.session_id, request.agent.name = "", request.agent.name or "default"
        # They can change, so a repeat with others is still about the same session.
        request.ClearField("annotations")
        request.for_message = False
        return digest(request) + self.history_digest


@dataclass(eq=False)
class Attach(Request[pb.Session]):
    """A client begins to follow the session from `after_seq`."""

    actor: Actor
    after_seq: int
    create: Create | None = None

    @property
    def creates(self) -> bool:
        return self.create is not None and self.create.creates

    def look_up(self, lookup: Lookup) -> None:
        if self.create and not lookup.state.last_seq:
            lookup.user = self.actor.user or lookup.user

    def decide(self, draft: Draft) -> pb.Session:
        if self.create:
            self.create.ensure_for(draft, self.actor)
        self.actor.check_reach(draft.session_id, draft.state)
        checks.check_cursor("after_seq", self.after_seq, draft.state.last_seq)
        return views.session_view(draft.session_id, draft.state, hibernated=False)


@dataclass(eq=False)
class Submit(Request[pb.Ack]):
    """A client's command. If it is refused, the session that `create` made for it is undone too."""

    actor: Actor
    command: pb.Command
    create: Create | None = None
    secrets: Parcel | None = None
    hide_secrets: Callable[[], None] | None = field(default=None, repr=False)
    """Takes quoted secrets out of the command. In a round it runs in slices, and keeps its turn."""

    @property
    def creates(self) -> bool:
        return self.create is not None and self.create.creates

    @property
    def vital(self) -> bool:
        """A cancel is how a client gets a session back, so no bug may stand in its way."""
        return self.command.HasField("cancel")

    def look_up(self, lookup: Lookup) -> None:
        if self.create:
            self.create.look_up(lookup)
        lookup.user = self.actor.user or lookup.user
        if (user_turns := lookup.state.user_turns) and not self.actor.user:
            lookup.backend_takes_over = lookup.state.turns_at_work.isdisjoint(user_turns)
        commands.look_up(lookup, self.command)

    def decide(self, draft: Draft) -> Any:
        if draft.facts.draining:
            raise shutting_down()
        if hide := self.hide_secrets:
            hide()
            self.hide_secrets = None
        if self.create:
            self.create.ensure_for(draft, self.actor)
        if self.secrets is None and not self.command.HasField("give_secrets"):
            return commands.decide(draft, self.actor, self.command)
        return secrets.decide(draft, self.actor, self.command, self.secrets)


@dataclass(eq=False)
class Refuse(Request[pb.Ack]):
    """A command that was refused before it came here. It takes its turn, so acks keep order."""

    fault: Fault

    def decide(self, draft: Draft) -> pb.Ack:
        raise self.fault


@dataclass(eq=False)
class OpenWorkflow(Request[pb.Workflow]):
    """Creates the session as an instance. With no definition, it only finds that of a repeat."""

    actor: Actor
    request: pb.StartWorkflowRequest
    definition: pb.WorkflowDefinition | None = None
    pins: Sequence[pb.Pin] = ()
    secrets: Parcel | None = None

    @property
    def creates(self) -> bool:
        return self.definition is not None

    def look_up(self, lookup: Lookup) -> None:
        lookup.pins += self.pins
        lookup.starts_work, lookup.owner = True, lookup.owner or self.request.owner

    def decide(self, draft: Draft) -> pb.Workflow:
        request, origin = self.request, digest(self.request)
        if self.definition is not None and not draft.state.last_seq:
            commands.check_quota(draft, self.actor)
            wanted = pb.CreateSessionRequest(metadata=request.metadata, owner=request.owner)
            wanted.agent.pin = True
            if "default" not in draft.policy.config.agents:
                named = filter(None, (step.participant for step in self.definition.steps))
                agents = [self.definition.participants[each].name for each in named]
                wanted.agent.name = next(iter(agents or draft.policy.config.agents), "")
            lifecycle.create(draft, wanted, origin)
            steps.open_workflow(draft, self.definition, request.input_json, self.pins)
            draft.accepted.append((self.actor, pb.Ack(turn=1, seq=1)))
        elif not repeats.matches(origin, draft.state.origin):
            raise already_exists(draft.session_id)
        secrets.keep(draft, draft.state.flow.turn, self.secrets)
        return views.workflow_view(draft.session_id, draft.state)


@dataclass(eq=False)
class Fork(Request[None]):
    """Makes a copy of another session's journal a session of its own."""

    request: pb.ForkSessionRequest
    original: lifecycle.Original
    adopts = True

    def decide(self, draft: Draft) -> None:
        lifecycle.fork(draft, self.request, self.original)


@dataclass(eq=False)
class Import(Request[None]):
    """Makes an exported journal this server's, or refuses it."""

    source: ties.Source = field(default_factory=ties.Source)
    adopts = True

    def decide(self, draft: Draft) -> None:
        lifecycle.adopt(draft, self.source)


@dataclass(eq=False)
class Delete(Request[list[str]]):
    """Asks whether the session may be erased. The answer names the children that are at work."""

    by_parent: bool = False

    def decide(self, draft: Draft) -> list[str]:
        if not self.by_parent:
            exchange.check_released(draft.state)
        return list(draft.state.children)


@dataclass(eq=False)
class PreviewRequest(Request[replies.ModelCall]):
    """Asks what the model would be sent next. It is for `Machine.rehearse` alone."""

    request: pb.PreviewRequestRequest

    def look_up(self, lookup: Lookup) -> None:
        commands.look_up_files(lookup, self.request)

    def decide(self, draft: Draft) -> replies.ModelCall:
        commands.check_files(draft, self.request)
        return replies.preview(draft, self.request)


@dataclass(eq=False)
class TakeOrder(Request[pb.Ack | None]):
    parent_id: str
    order: pb.Order
    secrets: Parcel | None = None
    creates = True

    @property
    def vital(self) -> bool:
        return self.order.cancel

    def look_up(self, lookup: Lookup) -> None:
        order = self.order
        lookup.budget_ids.update(order.assignment.restrictions.budgets, order.restrictions.budgets)
        lookup.pins += order.assignment.pins

    def decide(self, draft: Draft) -> pb.Ack | None:
        exchange.take_order(draft, self.parent_id, self.order)
        secrets.take_from_parent(draft, self.parent_id, self.secrets)
        return exchange.work_begun(draft.state) if self.order.HasField("overtaken") else None


@dataclass(eq=False)
class TakeSecrets(Request[None]):
    """A parent's secrets, for the turn that works for it."""

    parent_id: str
    secrets: Parcel | None

    def decide(self, draft: Draft) -> None:
        secrets.take_from_parent(draft, self.parent_id, self.secrets)


@dataclass(eq=False)
class TakeAnswer(Request[pb.Ack]):
    """A client's answer to a wait, which the parent passes on in the order with this number."""

    parent_id: str
    number: int
    actor: Actor
    command: pb.Command
    secrets: Parcel | None = None

    def look_up(self, lookup: Lookup) -> None:
        commands.look_up(lookup, self.command)

    def decide(self, draft: Draft) -> Any:
        answer = verdicts.take_answer(draft, self.parent_id, self.number, self.actor, self.command)
        secrets.take_from_parent(draft, self.parent_id, self.secrets, answer)
        return answer


@dataclass(eq=False)
class TakeReport(Input[None]):
    report: pb.Report

    def decide(self, draft: Draft) -> None:
        exchange.take_report(draft, self.report)


@dataclass(eq=False)
class Settle(Input[None]):
    """The outcome of the effect that the event at `began` began."""

    began: int
    outcome: object

    def decide(self, draft: Draft) -> None:
        # A call that a shutdown has counted as cut must stay cut.
        if self.began not in draft.state.counted:
            effects.settle(draft, self.began, self.outcome)


@dataclass(eq=False)
class ProvidersChanged(Input[None]):
    """These providers, MCP servers or workers have come, gone or changed."""

    names: Collection[str]

    def decide(self, draft: Draft) -> None:
        steps.providers_changed(draft, self.names)
        loop_workflows.providers_changed(draft)
        workers.withdraw_stale(draft)


class Wake(Input[None]):
    """Nothing has happened, but a session that has work goes on with it."""

    def decide(self, draft: Draft) -> None:
        pass


class Tick(Input[None]):
    """Delivers every due time that has come."""

    def decide(self, draft: Draft) -> None:
        waits.expire(draft)
        iterations.deliver_due(draft)


class CheckDeadline(Input[None]):
    def decide(self, draft: Draft) -> None:
        progress.check_deadline(draft)


class Suspend(Input[None]):
    """The running effects are about to be cut on purpose, which must not count as a crash."""

    def decide(self, draft: Draft) -> None:
        lifecycle.suspend(draft)


class GiveUp(Input[None]):
    """The store can never take what the session has decided, so all of its work ends."""

    def decide(self, draft: Draft) -> None:
        state = draft.state
        turns = [turn.number for turn in state.open_turns]
        faults.end_work(draft, turns, list(state.loops), list(state.background))


def delivered(request: pb.DeliverRequest, parcel: Parcel | None = None) -> Input[Any]:
    """The input that a message from another session stands for."""
    match request.WhichOneof("kind"):
        case "order":
            return TakeOrder(request.sender, request.order, parcel)
        case "refresh":
            return TakeSecrets(request.sender, parcel)
        case "report":
            return TakeReport(request.report)
        case "answer":
            # The session that the client spoke to has checked the client's scopes.
            actor = Actor(request.tenant, request.actor, frozenset(EVERY_SCOPE))
            return TakeAnswer(request.sender, request.number, actor, request.answer, parcel)
        case "worker":
            return workers.input_for(request.worker)
        case "pause_children":
            return pauses.PauseChildren()
        case "delete":
            return Delete(by_parent=True)
    return Tick()
