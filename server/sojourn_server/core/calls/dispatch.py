"""Starts the calls that have passed their checks, in the order and the number that are allowed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import waits
from sojourn_server.core.calls import (
    arguments,
    background,
    clearance,
    questions,
    results,
    secrets,
    workers,
)
from sojourn_server.core.calls.state import CallPhase, OpenCall
from sojourn_server.core.delegation import allowances, subagents
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS, Effect, EffectKind
from sojourn_server.core.loops import iterations
from sojourn_server.core.own_tools import ASK_USER
from sojourn_server.core.policy import ToolRule, permits
from sojourn_server.core.turn import turns
from sojourn_server.hooks import Context
from sojourn_server.slices import paced


@dataclass(slots=True)
class RunTool(Effect):
    call: pb.ToolCall
    context: Context
    can_ask: bool
    """Whether it may put questions to the user."""
    guarding_agents: Sequence[str] = ()
    """Whose input guards judge the answers."""
    shown: bool = False
    """Whether end users see the words of its progress."""


class Rules:
    """Finds calls' rules, and works out the tools of each agent among them only once."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._by_spec: dict[int, Mapping[str, ToolRule]] = {}
        self._ordered: set[str] | None = None

    def of(self, call: OpenCall) -> ToolRule | None:
        if call.step:
            return clearance.rule_for(self._draft, call)
        state, policy = self._draft.state.seen_by(call), self._draft.policy
        if (rules := self._by_spec.get(id(state.agent))) is None:
            configured = state.agent.name in policy.config.agents
            rules = self._by_spec[id(state.agent)] = policy.tools_of(state) if configured else {}
        return rules.get(call.call.name)

    def alone(self, call: OpenCall) -> bool:
        return bool((rule := self.of(call)) and rule.alone)

    def is_ordered(self, rule: ToolRule) -> bool:
        """Whether its calls may have to wait in line: it or another of its section runs alone."""
        if self._ordered is None:
            self._ordered = {r.source for r in self._draft.policy.tools.values() if r.alone}
        return rule.alone or rule.source in self._ordered


def advance_calls(draft: Draft, calls: Mapping[str, OpenCall]) -> None:
    """Moves on the calls of the turn's reply, or those in the background.

    It visits only the calls that are ready, so a thousand that wait for reviews cost it nothing.
    """
    state, policy, rules = draft.state, draft.policy, Rules(draft)
    if not state.ready_calls:
        return
    working = [call_id for call_id in state.working_calls if call_id in calls]
    if len(working) == 1 and rules.alone(calls[working[0]]):
        return
    at_work, held_back = len(working), set[str]()
    for call_id in paced(sorted(state.ready_calls, key=state.ready_calls.__getitem__)):
        if (call := calls.get(call_id)) is None or (call.origin and _lacks_config(draft, call)):
            continue
        rule = rules.of(call)
        if rule and call.call.name in held_back and not _needs_attention(draft, call, rule):
            continue
        if not clearance.is_valid(draft, call, rule):
            continue
        assert rule is not None
        if clearance.awaits_doubts(draft, call, rule):
            continue
        if background.applies(state, call, rule):
            if not (turns.may_start(draft) and turns.passes_checkpoint(draft, call_id)):
                return
            background.defer(draft, call, rule)
            continue
        if rule.runner == "subagent" and allowances.must_wait(state, policy, call):
            held_back.add(call.call.name)
            continue
        cleared = not clearance.lacks_consent(draft, call, rule)
        if rule.secrets and secrets.are_awaited(draft, call, rule, cleared=cleared):
            continue
        if not cleared:
            clearance.seek_consent(draft, call, rule)
            continue
        if rule.runner == "handoff" and any(c.call.name != "handoff" for c in calls.values()):
            # A handoff goes last, so that the other calls are handled as this agent's.
            continue
        if len(calls) > 1 and rules.is_ordered(rule) and _would_overtake(call, rule, calls, rules):
            held_back.add(call.call.name)
            continue
        most = 1 if rule.alone else policy.agent(state.seen_by(call)).max_parallel_calls
        if at_work >= most or not turns.may_start(draft, call):
            return
        if not (call.started or call.origin or turns.passes_checkpoint(draft, call_id)):
            return
        _start(draft, call, rule)
        if rule.runner == "handoff" or (rule.alone and call_id in state.working_calls):
            return
        at_work += call_id in state.working_calls


def _needs_attention(draft: Draft, call: OpenCall, rule: ToolRule) -> bool:
    """Whether something other than its place in line stands before a call."""
    undecided = call.started or background.applies(draft.state, call, rule)
    return undecided or clearance.lacks_consent(draft, call, rule)


def _would_overtake(
    call: OpenCall, rule: ToolRule, calls: Mapping[str, OpenCall], rules: Rules
) -> bool:
    """Calls that run alone keep the model's order, and a read stays behind its section's writes."""
    for earlier in calls.values():
        if earlier is call:
            break
        if rule.alone and earlier.phase is CallPhase.JUDGING:
            return True
        first = rules.of(earlier)
        if first and first.alone and (rule.alone or first.source == rule.source):
            return True
    return False


def _lacks_config(draft: Draft, call: OpenCall) -> bool:
    """A background call waits for its agent or its tool to come back, as a turn would."""
    state, policy = draft.state.seen_by(call), draft.policy
    if state.agent.name not in policy.config.agents:
        return True
    unknown = bool(policy.unlisted_for(state) or policy.unoffered_for(state))
    return unknown and call.call.name not in policy.tools_of(state)


def ask_about_cut_calls(draft: Draft, unlisted: Sequence[str]) -> None:
    """A person can reconcile a call without its MCP server, and so is asked before it is back."""
    if any(draft.policy.config.mcp[name].on_crash == "reconcile" for name in unlisted):
        known = draft.policy.tools_of(draft.state)
        for call in draft.state.turn.calls.values():
            if call.phase is CallPhase.CUT and not (call.retry_ordered or call.call.name in known):
                clearance.ask_to_reconcile(draft, call)


def _start(draft: Draft, call: OpenCall, rule: ToolRule) -> None:
    match rule.runner:
        case "server":
            draft.emit_for(call, pb.ToolStarted(call=call.call))
        case "client":
            offer = pb.ClientToolWait(call=arguments.as_given(call.call))
            offer.for_user = rule.definition.for_user
            reason = f"a client must run {call.call.name}"
            waits.start(draft, pb.Wait(reason=reason, client_tool=offer))
        case "worker":
            workers.offer(draft, call, rule)
        case "user":
            questions.ask_for_model(draft, call)
        case "subagent":
            subagents.delegate(draft, call)
        case "handoff":
            subagents.hand_off(draft, call)
        case "stop_loop":
            iterations.request_stop(draft, call)


def _plan(draft: Draft, began: pb.Event) -> RunTool:
    state, call = draft.state, draft.state.call(began.tool_started.call.id)
    offered = draft.policy.asks_user(state.seen_by(call))
    can_ask = offered and permits(state.options_of(call), ASK_USER)
    guarding = draft.policy.guarding_agents(state.seen_by(call)) if can_ask else ()
    shown = results.is_shown(draft, call)
    return RunTool(call.call, draft.call_context(call), can_ask, guarding, shown)


def _settle(draft: Draft, began: pb.Event, result: pb.ToolResult) -> None:
    results.finish(draft, draft.state.call(began.tool_started.call.id), result)


EFFECTS["tool_started"] = EffectKind(_plan, _settle, background.effect_failed, background.cut)
