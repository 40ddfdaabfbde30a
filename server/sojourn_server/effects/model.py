"""Asks the model for a turn's next reply."""

from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.core.context import truncation
from sojourn_server.core.context.messages import text_of
from sojourn_server.core.context.prompt import Prompt, without_earlier_files
from sojourn_server.core.effects import Failed
from sojourn_server.core.turn.replies import ModelCall, Reply
from sojourn_server.core.units import add_usage
from sojourn_server.effects.code import HOOK_TIMEOUT, UserCode
from sojourn_server.effects.guards import judge
from sojourn_server.effects.history import History
from sojourn_server.effects.scene import Scene
from sojourn_server.errors import Code, Fault
from sojourn_server.hooks import Context
from sojourn_server.models import Models, Overflow, Rejected, Sink, Unseen
from sojourn_server.probes import Probes
from sojourn_server.text import valid
from sojourn_server.tools import FunctionFailed, UserFunction
from sojourn_server.tools.results import as_json

MAX_PROVIDED_CHARS = 1_000_000


async def reply(
    models: Models, probes: Probes, code: UserCode, call: ModelCall, scene: Scene
) -> Reply | Failed:
    guards = code.agents[call.context.agent].output_guards if call.context else ()
    sink = Unseen() if guards else scene.sink
    prompt, left_out = await whole_prompt(code, call, scene.history)
    try:
        message = await _complete(models, prompt, sink)
    except Overflow as error:
        return Failed(error.failure, content_at_fault=True, overflow=True, window=error.window)
    except Rejected as error:
        return Failed(error.failure, content_at_fault=True)
    sent = (message.files_left_out and without_earlier_files(prompt)) or prompt
    opening = (
        call.selection.seqs[: 1 + len(call.selection.carried)],
        left_out,
        message.files_left_out,
    )
    found = await probes.check(sent, message, opening)
    if window := found.window:
        sink.restart()
        failure, usage = (
            truncation.failure(message.model, window),
            add_usage(message.usage, found.usage),
        )
        return Failed(failure, content_at_fault=True, overflow=True, window=window, usage=usage)
    if guards:
        # Guards judge only the text, so the reasoning must not reach clients.
        message.reasoning = ""
    if guards and message.text:
        return Reply(message, await judge(guards, call.context, message.text), found.usage)
    return Reply(message, usage=found.usage)


async def whole_prompt(code: UserCode, call: ModelCall, history: History) -> tuple[Prompt, int]:
    """The request as it is sent, and how many of its messages have lost their files."""
    entries, left_out = await history.entries(call.selection)
    prompt = replace(call.prompt, entries=list(entries.values()), cache_key=str(history.key))
    if call.context and (providers := code.agents[call.context.agent].context):
        newest = text_of(await history.message(call.newest_message)) if call.newest_message else ""
        context = replace(call.context, input=newest)
        provided = [await _provided(provider, context) for provider in providers]
        prompt.instructions = "\n\n".join(filter(None, [prompt.instructions, *provided]))
    return prompt, left_out


async def _provided(provider: UserFunction, context: Context) -> str:
    try:
        value = await provider(context=context, timeout=HOOK_TIMEOUT)
        text = "" if value is None else valid(value if isinstance(value, str) else as_json(value))
        if len(text) > MAX_PROVIDED_CHARS:
            raise FunctionFailed(f"it returned more than {MAX_PROVIDED_CHARS} characters")
    except FunctionFailed as error:
        message = f"the context provider {provider.name} failed: {error}"
        raise Fault(Code.ABORTED, "CONTEXT_PROVIDER_FAILED", message) from None
    return text


async def _complete(models: Models, prompt: Prompt, sink: Sink) -> pb.AssistantMessage:
    """A model may refuse files that another took, or so many. It is then asked without them."""
    try:
        return await models.complete(prompt, sink)
    except Rejected as error:
        if isinstance(error, Overflow) or (lighter := without_earlier_files(prompt)) is None:
            raise
    sink.restart()
    message = await models.complete(lighter, sink)
    message.files_left_out = True
    return message
