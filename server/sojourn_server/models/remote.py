"""Gets one reply from a provider over HTTP, through retries and remedies."""

import asyncio
import logging

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.errors import Code
from sojourn_server.models.anthropic import Anthropic
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.endpoint import Endpoint
from sojourn_server.models.failures import ProviderError, Transient
from sojourn_server.models.history import State
from sojourn_server.models.openai_chat import OpenAIChat
from sojourn_server.models.openai_responses import OpenAIResponses
from sojourn_server.models.output import Output
from sojourn_server.models.prompt import ModelError, Overflow, Rejected
from sojourn_server.models.throttle import MAX_RETRY_AFTER_SECONDS, Throttle
from sojourn_server.text import shorten, valid

log = logging.getLogger(__name__)

DIALECTS = {dialect.api: dialect for dialect in (OpenAIChat, OpenAIResponses, Anthropic)}
MAX_LESSONS = 1024
MAX_MESSAGE_CHARACTERS = 800
_SCHEMA_TROUBLE = r"schema|response_format|grammar|json_validate"


class Remote:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._dialect = DIALECTS[provider.api]
        self._endpoint = Endpoint(provider, self._dialect)
        self._throttle = Throttle(provider)
        # This remembers the remedies that worked for a model and an output schema, so that the
        # model refuses only once.
        self._lessons: dict[tuple[str, int], frozenset[Remedy]] = {}

    async def close(self) -> None:
        await self._endpoint.close()

    def render(self, prompt: Prompt, model: str) -> bytes:
        return self._request(prompt, model).body()

    async def complete(self, prompt: Prompt, model: str, output: Output) -> pb.AssistantMessage:
        try:
            async with asyncio.timeout(self._provider.timeout):
                return await self._persist(self._request(prompt, model), output)
        except TimeoutError:
            seconds = self._provider.timeout
            problem = f"No whole reply came in {seconds:g} s: try again, or raise timeout."
            failure = ModelError(Code.DEADLINE_EXCEEDED, "PROVIDER_TIMEOUT", problem)
        except ModelError as error:
            failure = error
        message = f"{shorten(model, 200)}: {self._endpoint.scrub(failure.message)}"
        printable = "".join(c for c in shorten(message, MAX_MESSAGE_CHARACTERS) if c.isprintable())
        failure.message = valid(printable)
        failure.args = (failure.message,)
        raise failure from None

    def _request(self, prompt: Prompt, model: str) -> Dialect:
        remedies = self._lessons.get(_lesson_key(prompt, model), frozenset())
        return self._dialect(self._provider, prompt, model, remedies)

    async def _persist(self, request: Dialect, output: Output) -> pb.AssistantMessage:
        prompt, model = request.prompt, request.model
        retries: int | None = 0
        while retries is not None:
            wait = None
            try:
                return await self._attempt(request, output)
            except Transient as error:
                failure: ModelError = error
            except ProviderError as said:
                failure, wait = said.classify(self._provider, prompt.profile), said.retry_after
                if remedy := _remedy(request, said, failure):
                    log.info("Asking %r again with %s", model, remedy.name)
                    remedies = request.remedies | {remedy}
                    request = self._dialect(self._provider, prompt, model, remedies)
                    continue
                if not said.retryable(failure) or (wait or 0) > MAX_RETRY_AFTER_SECONDS:
                    break
            self._throttle.failed(model, wait)
            retries = await self._throttle.back_off(model, retries, told=wait is not None)
        raise failure

    async def _attempt(self, request: Dialect, output: Output) -> pb.AssistantMessage:
        throttle = self._throttle
        async with throttle.slots:
            await throttle.wait_out_hold(request.model)
            output.restart()
            reader = request.reader(output)
            body, context = request.body(), request.prompt.context
            await self._endpoint.exchange(body, reader, throttle.accepted, context=context)
        throttle.succeeded()
        message = reader.message(request.prompt.tools)
        slots, fresh = reader.kept(), Remedy.DROP_REASONING in request.remedies
        if slots or fresh:
            message.provider_state = State(request.api, slots, fresh).encode()
        if request.remedies:
            self._learn(request)
        return message

    def _learn(self, request: Dialect) -> None:
        if len(self._lessons) >= MAX_LESSONS:
            self._lessons.clear()
        # Dropping reasoning is not remembered here. It concerns only one conversation, whose new
        # reply records it.
        lasting = request.remedies - {Remedy.DROP_REASONING}
        self._lessons[_lesson_key(request.prompt, request.model)] = lasting


def _lesson_key(prompt: Prompt, model: str) -> tuple[str, int]:
    return model, hash(prompt.output_schema_json)


def _remedy(request: Dialect, said: ProviderError, failure: ModelError) -> Remedy | None:
    refused = isinstance(failure, Rejected) and not isinstance(failure, Overflow)
    if refused or failure.reason == "PROFILE_REFUSED":
        for remedy, symptom in request.symptoms.items():
            if remedy not in request.remedies and said.says(symptom):
                return remedy
    # Servers refuse schemas in too many ways to recognise, so any refusal is tried without one.
    if request.schema and (refused or said.says(_SCHEMA_TROUBLE)):
        return Remedy.DROP_SCHEMA
    return None
