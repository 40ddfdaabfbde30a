"""Calls that workers run. Each is a wait, so it holds no task and outlives the server.

A worker takes a call before it is given it, and only that worker can then answer it. If its lease
runs out, the wait ends, and the call is cut as it would be by a crash of the server.
"""

from collections.abc import Set
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import checks, waits
from sojourn_server.core.calls import arguments, clearance, fold, results, secrets
from sojourn_server.core.calls.state import OpenCall, WorkerCall
from sojourn_server.core.draft import Draft
from sojourn_server.core.input import Input, Request
from sojourn_server.core.policy import ToolRule
from sojourn_server.core.state import State
from sojourn_server.core.waits import WAITS, WaitKind
from sojourn_server.errors import Fault, invalid

_WITHHELD = (
    "[The tool ran and {}. Its result is withheld, because it may quote a secret that the server "
    "no longer knows.]"
)


def offer(draft: Draft, call: OpenCall, rule: ToolRule) -> None:
    reason = f"a worker of {rule.source} must run {call.call.name}"
    wanted = pb.WorkerWait(call=call.call, name=rule.source)
    waits.start(draft, pb.Wait(reason=reason, worker=wanted))


def withdraw_stale(draft: Draft) -> None:
    """Sends the waiting calls back through their checks, where the config now asks for that."""
    for wait_id, queued in list(draft.state.worker_calls.items()):
        if not queued.worker_id and queued.name not in draft.policy.unoffered:
            _rule_if_current(draft, wait_id)


def _rule_if_current(draft: Draft, wait_id: str) -> ToolRule | None:
    """A call can wait for days, so what let it pass is checked again. It goes back on a no."""
    call, name = _call(draft.state, wait_id), draft.state.worker_calls[wait_id].name
    rule = clearance.rule_for(draft, call)
    if rule and secrets.missing(draft, call, rule):
        rule = None
    is_theirs = rule and rule.runner == "worker" and rule.source == name
    if rule and is_theirs and clearance.still_passes(draft, call, rule):
        return rule
    waits.withdraw(draft, wait_id)
    return None


def _call(state: State, wait_id: str) -> OpenCall:
    return state.call(state.waits[wait_id].worker.call.id)


def _held(state: State, worker_id: str, wait_id: str) -> OpenCall | None:
    found = state.worker_calls.get(wait_id)
    return _call(state, wait_id) if found and worker_id and found.worker_id == worker_id else None


@dataclass(eq=False)
class TakeCalls(Input[list[pb.WorkerCall]]):
    """Gives a worker new calls, and those that it took earlier but never received."""

    worker_id: str
    wanted: pb.TakeCalls

    def decide(self, draft: Draft) -> list[pb.WorkerCall]:
        state, wanted, tools = draft.state, self.wanted, set(self.wanted.tools)
        room = 0 if state.pause is not None or draft.facts.draining else wanted.most
        for wait_id, queued in list(state.worker_calls.items()):
            fits = not queued.worker_id and queued.name == wanted.name and queued.tool in tools
            if room and fits and (rule := _rule_if_current(draft, wait_id)):
                call, expire_time = _call(state, wait_id), waits.expiry(draft, rule.timeout)
                taken = pb.ToolStarted(
                    call=call.call, expire_time=expire_time, worker_id=self.worker_id
                )
                taken.secret_names.extend(secrets.granted(draft, call, rule))
                draft.emit_for(call, taken)
                room -= 1
        known = set(wanted.known)
        owed = [
            wait_id
            for wait_id, held in state.worker_calls.items()
            if held.worker_id == self.worker_id and wait_id not in known
        ]
        return [_as_given(draft, wait_id) for wait_id in owed if _can_give(draft, wait_id)]


def _can_give(draft: Draft, wait_id: str) -> bool:
    """A call that a restart kept from its worker has lost its secrets, and then counts as cut."""
    parcel = draft.secrets.get(secrets.turn_of_wait(draft.state, wait_id))
    if _covers(draft.state, wait_id, parcel.names if parcel else frozenset()):
        return True
    waits.withdraw(draft, wait_id)
    return False


def _covers(state: State, wait_id: str, names: Set[str]) -> bool:
    """Whether these are all the secrets that the worker was given for a call."""
    return all(name in names for name in state.waits[wait_id].worker.secret_names)


def _as_given(draft: Draft, wait_id: str) -> pb.WorkerCall:
    call = _call(draft.state, wait_id)
    known = draft.call_context(call)
    context = pb.CallContext(
        session_id=known.session_id,
        tenant=known.tenant,
        agent=known.agent,
        turn=known.turn,
        metadata=known.metadata,
        owner=known.owner,
        context_json=draft.state.options_of(call).context_json,
        idempotency_key=known.idempotency_key,
    )
    return pb.WorkerCall(ticket=wait_id, call=arguments.as_given(call.call), context=context)


@dataclass(eq=False)
class TakeResult(Input[None]):
    """A result that comes late, again, or from a worker that does not hold the call is dropped."""

    worker_id: str
    result: pb.WorkerResult
    hidden: Set[str] = frozenset()
    """The names of the secrets that have been hidden in it."""

    def decide(self, draft: Draft) -> None:
        given = self.result
        if (call := _held(draft.state, self.worker_id, given.ticket)) is None:
            return
        outcome = pb.TOOL_OUTCOME_FAILED if given.is_error else pb.TOOL_OUTCOME_SUCCEEDED
        result = pb.ToolResult(outcome=outcome, content=given.content, inexact=given.inexact)
        try:
            checks.check_attachments("attachments", given.attachments)
            if any(file.blob_id for file in given.attachments):
                raise invalid("attachments", "each need data")
            result.attachments.extend(given.attachments)
        except Fault as fault:
            result.content += f"\n[The tool ran, but its files were refused: {fault.message}]"
            result.inexact = True
        if not _covers(draft.state, given.ticket, self.hidden):
            result = pb.ToolResult(
                outcome=outcome,
                content=_WITHHELD.format("failed" if given.is_error else "succeeded"),
                inexact=True,
            )
        waits.end(draft, given.ticket, pb.WAIT_OUTCOME_SATISFIED)
        results.finish(draft, call, result)


@dataclass(eq=False)
class LoseWorker(Input[None]):
    worker_id: str
    wait_id: str

    def decide(self, draft: Draft) -> None:
        if _held(draft.state, self.worker_id, self.wait_id):
            waits.end(draft, self.wait_id, pb.WAIT_OUTCOME_LOST)


@dataclass(eq=False)
class WorkerProgress(Request[pb.ToolProgress | None]):
    """The answer is the progress for clients, unless the worker does not hold the call."""

    worker_id: str
    told: pb.WorkerProgress
    hidden: Set[str] = frozenset()

    def decide(self, draft: Draft) -> pb.ToolProgress | None:
        if (call := _held(draft.state, self.worker_id, self.told.ticket)) is None:
            return None
        if not _covers(draft.state, self.told.ticket, self.hidden):
            self.told.progress.message = ""
        self.told.progress.call_id = call.call.id
        self.told.progress.shown = results.is_shown(draft, call)
        return self.told.progress


def input_for(message: pb.WorkerMessage, hidden: Set[str] = frozenset()) -> Input[object]:
    match message.WhichOneof("kind"):
        case "take":
            return TakeCalls(message.worker_id, message.take)
        case "result":
            return TakeResult(message.worker_id, message.result, hidden)
        case "progress":
            return WorkerProgress(message.worker_id, message.progress, hidden)
    return LoseWorker(message.worker_id, message.lost)


def _started(state: State, wait: pb.Wait) -> None:
    assert not wait.worker.worker_id, "a call that was taken before it was offered"
    state.worker_calls[wait.id] = WorkerCall(wait.worker.name, wait.worker.call.name, "")
    fold.hold_call(state, wait)


def _ended(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    del state.worker_calls[wait.id]
    if ended.outcome == pb.WAIT_OUTCOME_LOST:
        call = state.call(wait.worker.call.id)
        call.lost_workers, call.lost_worker = call.lost_workers + 1, True
    fold.free_call(state, wait, ended)


def _timed_out(draft: Draft, wait: pb.Wait) -> None:
    results.abandon(draft, draft.state.call(wait.worker.call.id), "its time ran out")


WAITS["worker"] = WaitKind(None, _started, _ended, _timed_out)
