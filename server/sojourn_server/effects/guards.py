"""Puts a message, a call or a reply before the agent's guards."""

import logging
from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn.context import Line
from sojourn.text import without_values
from sojourn_server.core import schemas
from sojourn_server.core.calls.guards import JudgeCall, Judgement, JudgeMessage
from sojourn_server.effects.code import HOOK_TIMEOUT, UserCode
from sojourn_server.effects.scene import Scene
from sojourn_server.hooks import Block, Context, Review
from sojourn_server.text import shorten, valid
from sojourn_server.tools import FunctionFailed, UserFunction
from sojourn_server.tools.functions import secrets_of

log = logging.getLogger(__name__)


async def judge_message(code: UserCode, asked: JudgeMessage, scene: Scene) -> Judgement:
    history, context = scene.history, asked.context
    await history.make_room(scene.claim, [asked.seq])
    text = await history.guarded_words(await history.message(asked.seq))
    return await judge_words(code, asked.agents, context, text)


async def judge_words(
    code: UserCode, agents: Sequence[str], context: Context, text: str
) -> Judgement:
    guards = [guard for name in agents for guard in code.agents[name].input_guards]
    return await judge(guards, context, text)


class GuardedLine(Line):
    """A running tool's line, on which an answer counts as declined unless the guards allow it."""

    def __init__(self, code: UserCode, agents: Sequence[str], context: Context) -> None:
        self.cancelled, self.can_ask = context.line.cancelled, context.line.can_ask
        self._code = code
        self._agents = agents
        self._context = context

    def report(self, progress: pb.ToolProgress) -> None:
        self._context.line.report(progress)

    async def ask(self, question: pb.QuestionWait) -> pb.WaitEnded:
        ended = await self._context.line.ask(question)
        if not ended.answer:
            return ended
        # JSON can spell a word with escapes, which a guard would not know.
        text = ended.answer
        text = schemas.as_json(schemas.parse(text)) if question.schema_json else text
        judgement = await judge_words(self._code, self._agents, self._context, text)
        allowed = judgement.verdict == pb.VERDICT_ALLOW
        return ended if allowed else pb.WaitEnded(outcome=pb.WAIT_OUTCOME_DENIED)


async def judge_call(code: UserCode, asked: JudgeCall, scene: Scene) -> Judgement:
    call, context = asked.call, asked.context
    guards = code.agents[context.agent].tool_guards if context.agent else ()
    needs_review = code.predicate(call.name)
    judgement = await judge(guards, context, call.name, schemas.parse(call.arguments_json))
    if judgement.verdict != pb.VERDICT_ALLOW or not needs_review:
        return judgement
    if await needs_review(schemas.parse(call.arguments_json), context):
        return Judgement(pb.VERDICT_REVIEW, f"{call.name} needs approval")
    return judgement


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
            return Judgement(pb.VERDICT_BLOCK, _bounded(reason, context))
        if judgement.verdict == pb.VERDICT_ALLOW:
            judgement = Judgement(pb.VERDICT_REVIEW, _bounded(answer.reason, context))
    return judgement


def _bounded(reason: object, context: Context | None) -> str:
    text = without_values(valid(str(reason)), secrets_of(context))
    return shorten(text, 2000) or "no reason was given"
