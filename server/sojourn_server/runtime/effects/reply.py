"""The step that asks the model."""

import dataclasses

from sojourn import v1 as pb
from sojourn_server.core.outcomes import Failed, Outcome, Reply
from sojourn_server.core.state import State
from sojourn_server.errors import Code
from sojourn_server.models import Models, Overflow, Prompt, Rejected, Sink, Unseen
from sojourn_server.runtime.effects import truncation
from sojourn_server.runtime.effects.guards import judge
from sojourn_server.runtime.effects.prompt import PromptPlan
from sojourn_server.runtime.effects.scene import Effect, Scene
from sojourn_server.runtime.history import plain


def prepare(scene: Scene, state: State) -> Effect:
    plan = PromptPlan(scene, state, state.turn.options)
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
        if not reply.files_left_out and truncation.detect(prompt, plan.opening, reply):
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
    """A model may refuse files that another took, or so many. It is then asked without them."""
    try:
        return await models.complete(prompt, sink)
    except Overflow:
        raise
    except Rejected:
        messages = [entry.message for entry in prompt.entries]
        replies = [
            i for i, message in enumerate(messages) if isinstance(message, pb.AssistantMessage)
        ]
        answered = max(replies, default=0)
        if not any(getattr(message, "attachments", None) for message in messages[:answered]):
            raise
    sink.restart()
    entries = [*map(plain, prompt.entries[:answered]), *prompt.entries[answered:]]
    reply = await models.complete(dataclasses.replace(prompt, entries=entries), sink)
    reply.files_left_out = True
    return reply


def _truncated(reply: pb.AssistantMessage) -> Failed:
    seen = reply.usage.input_tokens
    message = (
        f"{reply.model} silently dropped part of its input and read only {seen} tokens: "
        "give it a larger window, and state that as context_window in the config"
    )
    failure = pb.Failure(code=Code.OUT_OF_RANGE, reason="CONTEXT_TRUNCATED", message=message)
    return Failed(failure, content_at_fault=True, overflow=True, window=seen)
