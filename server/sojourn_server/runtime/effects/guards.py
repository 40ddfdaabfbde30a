"""The step that puts a message or a call before the guards."""

import logging
from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.core.outcomes import Judgement, Outcome
from sojourn_server.core.state import State
from sojourn_server.hooks import Block, Review
from sojourn_server.runtime.effects.scene import HOOK_TIMEOUT, Effect, Scene
from sojourn_server.text import shorten, valid
from sojourn_server.tools import Context, FunctionFailed, UserFunction

log = logging.getLogger(__name__)


def prepare(scene: Scene, state: State) -> Effect:
    subject, code = scene.began.guard_started, scene.services.agents[state.agent.name]
    context = scene.context(state, state.turn.options, subject.call_id)

    async def judge_message() -> Outcome:
        (entry,) = await scene.history.entries([subject.subject_seq])
        assert isinstance(entry.message, pb.Input)
        files = [file for file in entry.message.attachments if file.media_type.startswith("text/")]
        texts = [entry.message.text, *(file.data.decode(errors="replace") for file in files)]
        return await judge(code.input_guards, context, "\n\n".join(texts))

    if not subject.call_id:
        return judge_message
    call = state.turn.calls[subject.call_id].call
    tool = scene.services.toolbox.tools.get(call.name)

    async def judge_call() -> Outcome:
        judgement = await judge(
            code.tool_guards, context, call.name, schemas.parse(call.arguments_json)
        )
        if judgement.verdict != pb.VERDICT_ALLOW or not (tool and tool.review_if):
            return judgement
        if await tool.review_if(schemas.parse(call.arguments_json), context):
            return Judgement(pb.VERDICT_REVIEW, f"{call.name} needs approval")
        return judgement

    return judge_call


async def judge(
    guards: Sequence[UserFunction], context: Context | None, *given: object
) -> Judgement:
    """The first block wins, then the first request for a review. Anything unclear blocks."""
    judgement = Judgement()
    for guard in guards:
        try:
            answer = await guard(*given, context=context, timeout=HOOK_TIMEOUT)
        except FunctionFailed as error:
            # Only the log gets the error's text, which may quote what the guard was to hold back.
            log.warning("the guard %s failed: %r", guard.name, str(error))
            answer = Block(f"the guard {guard.name} failed: see the server's log")
        if answer is None or answer is True:
            continue
        if not isinstance(answer, Review):
            reason = answer.reason if isinstance(answer, Block) else f"{guard.name} refused it"
            return Judgement(pb.VERDICT_BLOCK, _bounded(reason))
        if judgement.verdict == pb.VERDICT_ALLOW:
            judgement = Judgement(pb.VERDICT_REVIEW, _bounded(answer.reason))
    return judgement


def _bounded(reason: object) -> str:
    return shorten(valid(str(reason)), 2000) or "no reason was given"
