"""The effect that asks the model for a turn's next reply, and what follows from its outcome."""

from collections.abc import Sequence
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import checks, waits
from sojourn_server.core.calls import results
from sojourn_server.core.calls.guards import Judgement, blocked
from sojourn_server.core.context.prompt import Prompt, Selection
from sojourn_server.core.context.standing import Instructions
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS, Effect, EffectKind
from sojourn_server.core.policy import output_schema
from sojourn_server.core.session import following
from sojourn_server.core.turn import failures, turns
from sojourn_server.core.turn.state import POLICY_REASON
from sojourn_server.errors import Code, Fault
from sojourn_server.hooks import Context

MAX_CALLS_PER_REPLY = 1000


@dataclass(slots=True)
class ModelCall(Effect):
    prompt: Prompt
    """The request, still without its messages and without what context providers add."""
    selection: Selection
    turn: int
    newest_message: int
    context: Context | None
    """Set where the agent has context providers or output guards, which are called with it."""
    unproven: list[int]
    """The messages that no provider has accepted yet, which are suspected first."""
    may_compact: bool
    refused_before: bool
    """Whether a provider's safety rules stopped the last turn, with no reply since."""
    reasoning_shown: bool = False


@dataclass(frozen=True, slots=True)
class Reply:
    message: pb.AssistantMessage
    judgement: Judgement = Judgement()  # noqa: RUF009


def _plan(draft: Draft, began: pb.Event) -> ModelCall:
    return _model_call(draft, draft.state.turn.options)


def _model_call(draft: Draft, options: pb.TurnOptions, unseen: Sequence[int] = ()) -> ModelCall:
    """Only a preview adds `unseen` messages, since no guard has passed those."""
    state, policy, turn = draft.state, draft.policy, draft.state.active
    checks.check_configured(policy, state)
    if policy.unlisted and (unlisted := policy.unlisted_for(state)):
        message = f"the MCP server {unlisted[0]!r} is unavailable: {policy.unlisted[unlisted[0]]}"
        raise Fault(Code.UNAVAILABLE, "MCP_UNAVAILABLE", message)
    agent, tools = policy.agent(state), policy.offered(state, options)
    schema = output_schema(state, options)
    profile = _profile(draft, options, tools)
    profile.model, fallbacks = checks.usable_models(policy, state, profile.model)
    standing = policy.instructions_for(state, tools, options.skills)
    prompt = Prompt(
        profile,
        _instructions(standing, options, schema),
        (),
        tools,
        schema,
        fallback_models=fallbacks,
        agent=state.agent.name,
        settings=policy.shape(state).settings,
        hosted_tools=policy.hosted(state, options),
        context=draft.key_context(),
        extra_instructions=options.extra_instructions,
        standing=standing,
    )
    selection = Selection.of(state, unseen, state.context.files_from.get(profile.model, 0))
    number, newest = (turn.number, turn.newest_message) if turn else (state.turn_count, 0)
    context = draft.user_context(number, options) if agent.context or agent.output_guards else None
    last_reason = state.last_result.failure.reason if state.last_result else ""
    return ModelCall(
        prompt,
        selection,
        number,
        max([newest, *unseen]),
        context,
        state.context.seqs[state.context.proven :],
        may_compact=not turn or turn.overflows < failures.MAX_OVERFLOWS,
        refused_before=last_reason == POLICY_REASON and not (turn and turn.replies),
        reasoning_shown=agent.show_reasoning,
    )


def _profile(
    draft: Draft, options: pb.TurnOptions, tools: Sequence[pb.ToolDefinition]
) -> pb.Profile:
    (profile := pb.Profile()).CopyFrom(draft.state.agent.profile)
    profile.MergeFrom(options.profile)
    if (choice := profile.tool_choice) in ("", "auto", "none"):
        return profile
    if (turn := draft.state.active) and (turn.replies or turn.outcome):
        # A forced call holds only for the first reply to a message, or the work could never end.
        profile.tool_choice = ""
    elif not any(choice in ("required", tool.name) for tool in tools):
        message = f"tool_choice is {choice!r}, but this turn has no such tool"
        raise Fault(Code.INVALID_ARGUMENT, "INVALID_ARGUMENT", message)
    return profile


def _instructions(standing: Instructions, options: pb.TurnOptions, schema: str) -> str:
    parts = [standing.text, options.extra_instructions]
    if schema:
        parts.append(f"Give your final answer as JSON alone, fitting this schema: {schema}")
    return "\n\n".join(filter(None, parts))


def _settle(draft: Draft, began: pb.Event, reply: Reply | failures.Refused) -> None:
    if isinstance(reply, failures.Refused):
        failures.reply_refused(draft, reply)
        return
    message, judgement = reply.message, reply.judgement
    turns.count_reply(draft, message)
    del message.tool_calls[MAX_CALLS_PER_REPLY:]
    if judgement.verdict == pb.VERDICT_ALLOW:
        turns.record_reply(draft, message)
    elif judgement.verdict == pb.VERDICT_REVIEW:
        review = pb.ReviewWait(stage=pb.GUARD_STAGE_OUTPUT, subject_seq=draft.next_seq)
        draft.emit(pb.ReplyHeld(reply=message))
        waits.start(draft, pb.Wait(reason=judgement.reason, review=review))
    else:
        decided = pb.GuardDecided(
            stage=pb.GUARD_STAGE_OUTPUT,
            verdict=judgement.verdict,
            reason=judgement.reason,
            usage=message.usage,
        )
        draft.emit(decided)
        turns.fail_turn(draft, blocked("the reply", judgement.reason))


EFFECTS["reply_started"] = EffectKind(_plan, _settle, failures.reply_failed)


def preview(draft: Draft, request: pb.PreviewRequestRequest) -> ModelCall:
    """Goes on to the next model call, with the request's message as a new turn if it has one."""
    state = draft.state
    if request.HasField("input") or not state.active:
        following.catch_up(draft)
    checks.check_configured(draft.policy, state)
    checks.check_options("options", request.options, draft.policy, state.agent.name)
    results.abandon_all(draft, "this is a preview")
    if request.HasField("input"):
        checks.check_input("input", request.input)
        for turn in state.open_turns:
            turns.cancel_turn(draft, turn)
        message = draft.stored_input(request.input)
        turns.queue_turn(draft, pb.TurnQueued(input=message, options=request.options))
    if state.queue and not state.active:
        draft.emit(pb.TurnStarted(), turn=state.queue[0].number)
    options = state.active.options if state.active else request.options
    return _model_call(draft, options, [incoming.seq for incoming in state.inbox])
