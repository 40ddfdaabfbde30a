"""Iterations that are workflows. Such a turn asks no model: it has one child, and ends as that."""

from collections.abc import Collection

import msgspec

from sojourn import v1 as pb
from sojourn_server.core import checks, restrictions, schemas, waits
from sojourn_server.core.authority import beyond_token
from sojourn_server.core.delegation import allowances, orders, subagents
from sojourn_server.core.delegation.amounts import TOKENS
from sojourn_server.core.draft import Draft
from sojourn_server.core.loops.state import Loop
from sojourn_server.core.session import budgets
from sojourn_server.core.state import State
from sojourn_server.core.turn import progress, turns
from sojourn_server.core.workflows import definitions
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.text import quoted

_CUT_OFF = pb.Failure(
    code=Code.ABORTED,
    reason="OUTCOME_UNKNOWN",
    message="its workflow stayed with the original session, and may have taken effect",
)


def check_spec(draft: Draft, spec: pb.LoopSpec) -> None:
    """What only an agent's turn could heed is refused, so that no setting is passed over."""
    options = spec.options
    unheeded = {
        "agent_can_stop": spec.agent_can_stop,
        "fresh_context": spec.fresh_context,
        "input.attachments": spec.input.attachments,
        "input.call_id": spec.input.call_id,
        "limits.max_active_time": spec.limits.max_active_time.ByteSize(),
        "options.profile": options.profile.ByteSize() and not spec.HasField("model_planner"),
        "options.extra_instructions": options.extra_instructions,
        "options.output_schema_json": options.output_schema_json,
        "options.skills": options.skills,
        "options.checkpoints": options.checkpoints.ByteSize(),
    }
    for field in (field for field, is_set in unheeded.items() if is_set):
        raise invalid(f"spec.{field}", "does not go with a workflow")
    check_input(draft, spec, "spec.input.text", spec.input.text)


def check_input(draft: Draft, spec: pb.LoopSpec, field: str, input_json: str) -> None:
    if (workflow := draft.policy.config.workflows.get(spec.workflow)) is None:
        known = checks.choices(draft.policy.config, draft.policy.config.workflows)
        raise invalid("spec.workflow", f"{quoted(spec.workflow)} is not in the config{known}")
    if spec.on_signal:
        # Each signal brings the rest of the input.
        schemas.check_json(field, input_json)
    else:
        definitions.check_input(field, workflow, input_json)


def check_allowed(draft: Draft, spec: pb.LoopSpec, token_agents: Collection[str]) -> None:
    """It is asked again for each iteration, since the config and the session may have changed."""
    state, policy, name = draft.state, draft.policy, spec.workflow
    participants = definitions.configured(policy.config, name).participants
    if token_agents and not participants:
        raise beyond_token("a workflow with no participants needs a token for the whole tenant")
    for agent in participants.values():
        if token_agents and agent.name not in token_agents:
            raise beyond_token(f"the loop's token is not for the agent {quoted(agent.name)}")
    if name in spec.options.deny_tools or not restrictions.tool_test(state.restrictions)(name, ""):
        raise checks.not_allowed(f"the workflow {name!r} was taken from this session")
    checks.configured_agent(policy, state.agent.name)
    if allowances.is_too_deep(state, policy, for_workflow=True):
        problem = "a workflow and its participants would lie deeper than the agent's max_depth"
        raise Fault(Code.RESOURCE_EXHAUSTED, "MAX_DEPTH", problem)


def check_signal(draft: Draft, loop: Loop, signal: pb.Signal) -> None:
    """The sender hears of a bad payload at once, unless a planner may yet change the input."""
    workflow = draft.policy.config.workflows.get(loop.spec.workflow)
    if workflow and not loop.spec.HasField("planner"):
        definitions.check_input("signal.payload_json", workflow, input_of(loop, signal))


def input_of(loop: Loop, signal: pb.Signal) -> str:
    """A payload adds to the loop's own input, and can replace no part of it."""
    try:
        own, sent = (
            schemas.parse(text or "null") for text in (loop.input.text, signal.payload_json)
        )
    except ValueError:
        raise invalid("the loop's input", "is not JSON") from None
    if sent is None:
        return loop.input.text or "null"
    if own is None:
        return signal.payload_json
    if not (isinstance(own, dict) and isinstance(sent, dict)):
        raise invalid("signal.payload_json", "and the loop's input must both be objects")
    return msgspec.json.encode(sent | own).decode()


def advance_iteration(draft: Draft, loop: Loop) -> None:
    state = draft.state
    if state.turn.children > state.turn.unpinned:
        if not any(each.is_iteration and not each.cancelled for each in state.children.values()):
            turns.fail_turn(draft, _CUT_OFF)
    elif (
        state.turn.last_unpinned in state.outboxes
        or _waits_to_pin(state)
        or progress.waits_for_config(draft, needs_tools=False)
    ):
        return
    elif spent := budgets.exhausted(draft):
        turns.fail_turn(draft, spent)
    elif allowances.funds_of(state, draft.policy).covers({TOKENS: 1}) and turns.may_start(draft):
        _start(draft, loop)


def _waits_to_pin(state: State) -> list[str]:
    timed = (state.waits[wait_id] for wait_id in state.server_waits if wait_id in state.expiries)
    return [wait.id for wait in timed if wait.HasField("provider")]


def providers_changed(draft: Draft) -> None:
    """Only the pinning can tell which providers a workflow needs, so any change is worth a try."""
    for wait_id in _waits_to_pin(draft.state) if draft.state.workflow_loop else ():
        waits.end(draft, wait_id, pb.WAIT_OUTCOME_SATISFIED)


def _start(draft: Draft, loop: Loop) -> None:
    try:
        check_allowed(draft, loop.spec, loop.token_agents)
        given = input_of(loop, loop.wake.signal)
        allowance = allowances.for_iteration(draft.state, draft.policy)
        assignment = subagents.for_workflow(draft, None, loop.spec.workflow, given, allowance)
    except Fault as fault:
        turns.fail_turn(draft, fault.failure)
    else:
        child_id = orders.new_child_id(draft)
        orders.give(draft, pb.Order(child_session_id=child_id, assignment=assignment))
