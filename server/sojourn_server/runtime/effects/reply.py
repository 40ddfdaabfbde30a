"""The step that asks the model."""

import dataclasses

from sojourn import v1 as pb
from sojourn_server.core.context import without_files
from sojourn_server.core.outcomes import Failed, Outcome, Reply
from sojourn_server.core.state import State
from sojourn_server.errors import Code
from sojourn_server.models import Entry, Models, Overflow, Prompt, Rejected, Sink, Unseen
from sojourn_server.runtime.effects import truncation
from sojourn_server.runtime.effects.guards import judge
from sojourn_server.runtime.effects.prompt import PromptPlan
from sojourn_server.runtime.effects.scene import Effect, Scene


def prepare(scene: Scene, state: State) -> Effect:
    plan = PromptPlan(scene, state, state.turn.options)
    first_seq = state.context.seqs[0] if state.context.seqs else 0
    guards = plan.code.output_guards
    sink = Unseen() if guards or scene.preview is None else scene.preview

    async def run() -> Outcome:
        prompt = await plan.build()
        try:
            reply = await _complete(scene.services.models, prompt, sink)
        except Overflow as error:
            return Failed(error.failure, content_at_fault=True, overflow=True, window=error.window)
        except Rejected as error:
            return Failed(error.failure, content_at_fault=True)
        if truncation.detect(prompt, first_seq, reply):
            sink.restart()
            return _truncated(reply)
        if not guards:
            return Reply(reply)
        reply.reasoning = ""  # no guard has seen it
        if not reply.text:
            return Reply(reply)
        return Reply(reply, await judge(guards, plan.context, reply.text))

    return run


async def _complete(models: Models, prompt: Prompt, sink: Sink) -> pb.AssistantMessage:
    """A model may refuse files that an earlier one took. It is then asked without them."""
    try:
        return await models.complete(prompt, sink)
    except Overflow:
        raise
    except Rejected:
        entries, answered = list(prompt.entries), False
        for index in reversed(range(len(entries))):
            message = entries[index].message
            if isinstance(message, pb.AssistantMessage):
                answered = True
            elif answered and message.attachments:
                entries[index] = Entry(without_files(message))
        if all(new is old for new, old in zip(entries, prompt.entries, strict=True)):
            raise
    sink.restart()
    return await models.complete(dataclasses.replace(prompt, entries=entries), sink)


def _truncated(reply: pb.AssistantMessage) -> Failed:
    seen = reply.usage.input_tokens
    message = (
        f"{reply.model} silently dropped part of its input and read only {seen} tokens: "
        "give it a larger window, and state that as context_window in the config"
    )
    failure = pb.Failure(code=Code.OUT_OF_RANGE, reason="CONTEXT_TRUNCATED", message=message)
    return Failed(failure, content_at_fault=True, overflow=True, window=seen)
