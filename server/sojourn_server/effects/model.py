"""Asks the model for a turn's next reply."""

from dataclasses import replace

from sojourn import v1 as pb
from sojourn.text import without_values
from sojourn_server.core.calls.guards import Judgement
from sojourn_server.core.context.messages import text_of
from sojourn_server.core.context.prompt import Entry, Prompt, without_earlier_files
from sojourn_server.core.effects import Failed
from sojourn_server.core.turn.failures import Refused
from sojourn_server.core.turn.replies import ModelCall, Reply
from sojourn_server.effects.blame import Inquiry
from sojourn_server.effects.code import HOOK_TIMEOUT, UserCode
from sojourn_server.effects.guards import judge
from sojourn_server.effects.history import History
from sojourn_server.effects.scene import Scene
from sojourn_server.errors import Code, Fault, forget_frames
from sojourn_server.hooks import Context
from sojourn_server.models import (
    ModelError,
    Models,
    Overflow,
    PolicyStop,
    Rejected,
    Sink,
    Unseen,
)
from sojourn_server.text import valid
from sojourn_server.tools import FunctionFailed, UserFunction
from sojourn_server.tools.functions import secrets_of
from sojourn_server.tools.results import as_json

MAX_PROVIDED_CHARS = 1_000_000


async def reply(
    models: Models, code: UserCode, call: ModelCall, scene: Scene
) -> Reply | Refused | Failed:
    guards = code.agents[call.context.agent].output_guards if call.context else ()
    sink = Unseen() if guards else scene.sink
    await scene.history.make_room(scene.claim, call.selection.seqs, call.prompt.fixed_size)
    prompt, entries = await whole_prompt(code, call, scene.history)
    try:
        try:
            message = await _complete(models, prompt, sink)
        except Rejected as error:
            forget_frames(error)
            sink.restart()
            if lighter := _lighter(prompt, error):
                # It was refused without its earlier files too, so their messages are not to blame.
                entries = dict(zip(entries, lighter.entries, strict=True))
            return await Inquiry(models, call, prompt, entries).after(error)
    except ModelError as error:
        forget_frames(error)
        return Failed.of(error)
    if message.finish_reason == pb.FINISH_REASON_REFUSED:
        if guards:
            message = pb.AssistantMessage(
                finish_reason=message.finish_reason,
                usage=message.usage,
                model=message.model,
                provider_request_id=message.provider_request_id,
            )
        refused = await Inquiry(models, call, prompt, entries).after_refusing(message)
        if refused.goes_on:
            sink.restart()
        return refused
    judgement = Judgement()
    if guards:
        # Guards judge only the text, so the reasoning must not reach clients.
        message.reasoning = ""
        judgement = await judge(guards, call.context, message.text) if message.text else judgement
        cited = "\n".join(w for s in message.sources for w in (s.title, s.url, s.quote) if w)
        if cited and (await judge(guards, call.context, cited)).verdict != pb.VERDICT_ALLOW:
            del message.sources[:]
    return Reply(message, judgement)


async def whole_prompt(
    code: UserCode, call: ModelCall, history: History
) -> tuple[Prompt, dict[int, Entry]]:
    """The request as it is sent, and its messages by position."""
    entries, left_out = await history.entries(call.selection)
    prompt = call.prompt
    prompt.entries, prompt.cache_key = list(entries.values()), str(history.key)
    prompt.last_request = history.last_request
    prompt.opening = call.selection.seqs[: 1 + len(call.selection.carried)], left_out
    if call.context and prompt.settings and (named := prompt.settings.context):
        # The turn may have begun with fewer providers than the agent has now.
        loaded, agent = code.agents[prompt.agent].context, code.config.agents[prompt.agent]
        providers = [loaded[agent.context.index(each)] for each in named]
        newest = text_of(await history.message(call.newest_message)) if call.newest_message else ""
        context = replace(call.context, input=newest)
        provided = [await _provided(provider, context) for provider in providers]
        parts = filter(None, [prompt.instructions, *provided])
        start = len(prompt.instructions) if any(provided) else None
        prompt = replace(prompt, instructions="\n\n".join(parts), provided_from=start)
    return prompt, entries


async def _provided(provider: UserFunction, context: Context) -> str:
    try:
        value = await provider(context=context, timeout=HOOK_TIMEOUT)
        text = "" if value is None else valid(value if isinstance(value, str) else as_json(value))
        if len(text) > MAX_PROVIDED_CHARS:
            raise FunctionFailed(f"it returned more than {MAX_PROVIDED_CHARS} characters")
    except FunctionFailed as error:
        message = f"the context provider {provider.name} failed: {error}"
        raise Fault(Code.ABORTED, "CONTEXT_PROVIDER_FAILED", message) from None
    return without_values(text, secrets_of(context))


def _lighter(prompt: Prompt, error: Rejected) -> Prompt | None:
    return None if isinstance(error, Overflow | PolicyStop) else without_earlier_files(prompt)


async def _complete(models: Models, prompt: Prompt, sink: Sink) -> pb.AssistantMessage:
    """A model may refuse files that another took, or so many. It is then asked without them."""
    try:
        return await models.complete(prompt, sink)
    except Rejected as error:
        forget_frames(error)
        if (lighter := _lighter(prompt, error)) is None:
            raise
    sink.restart()
    lighter.opening = prompt.opening, "without files"
    message = await models.complete(lighter, sink)
    message.files_left_out = True
    return message
