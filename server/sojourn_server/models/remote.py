"""Gets one reply from a provider over HTTP, through retries, remedies and probes."""

import asyncio
import functools
import logging
import random
import time
from collections.abc import Hashable
from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Entry, Prompt
from sojourn_server.errors import Code
from sojourn_server.models.anthropic import Anthropic
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.endpoint import Endpoint
from sojourn_server.models.evidence import PROBE, Evidence, may_be_conversation, setup_of
from sojourn_server.models.failures import ProviderError, is_outage, is_rate_limit, recast
from sojourn_server.models.history import State
from sojourn_server.models.openai_chat import OpenAIChat
from sojourn_server.models.openai_responses import OpenAIResponses
from sojourn_server.models.output import Output
from sojourn_server.models.prompt import (
    Bill,
    ModelError,
    Overflow,
    PolicyStop,
    Rejected,
    Transient,
    Unseen,
)
from sojourn_server.models.throttle import LONGEST_TRIAL_PAUSE, Throttle
from sojourn_server.text import shorten, valid

log = logging.getLogger(__name__)

DIALECTS = {dialect.api: dialect for dialect in (OpenAIChat, OpenAIResponses, Anthropic)}
MAX_LESSONS = 1024
MAX_MESSAGE_CHARACTERS = 800
MAX_BACKOFF_SECONDS = 8
# A request must fail so many times between probes that succeed, before it is taken for the cause.
_ALTERNATIONS = 3
_SCHEMA_TROUBLE = r"schema|response_format|grammar|json_validate"


class Remote:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._dialect = DIALECTS[provider.api]
        self._endpoint = Endpoint(provider, self._dialect)
        self._slots = asyncio.Semaphore(provider.max_concurrent)
        self._throttle = Throttle()
        self._evidence = Evidence(self.accepts)
        self._broken: dict[Hashable, tuple[float, ModelError]] = {}
        # This remembers the remedies that worked for a model and an output schema, so that the
        # model refuses only once.
        self._lessons: dict[tuple[str, int], frozenset[Remedy]] = {}

    async def close(self) -> None:
        self._evidence.close()
        await self._endpoint.close()

    def render(self, prompt: Prompt, model: str) -> bytes:
        return self._request(prompt, model).body()

    async def complete(
        self, prompt: Prompt, model: str, output: Output, bill: Bill, *, has_fallback: bool
    ) -> pb.AssistantMessage:
        if self._broken and has_fallback:
            until, failure = self._broken.get(setup_of(prompt, model), (0, None))
            if failure and time.monotonic() < until:
                raise recast(failure, ModelError)
        try:
            return await self._look_into(prompt, model, output, bill, has_fallback)
        except ModelError as error:
            if has_fallback and error.status and type(error) is ModelError:
                self._note_broken(error, prompt)
            raise

    def _note_broken(self, failure: ModelError, prompt: Prompt) -> None:
        """Sends the requests with this setup straight to the fallback for a while."""
        if len(self._broken) >= MAX_LESSONS:
            self._broken.clear()
        if (setup := setup_of(prompt, failure.model)) not in self._broken:
            log.warning("the model %r fails (%s), and is skipped", failure.model, failure.reason)
        self._broken[setup] = time.monotonic() + LONGEST_TRIAL_PAUSE, failure

    async def _look_into(
        self, prompt: Prompt, model: str, output: Output, bill: Bill, has_fallback: bool
    ) -> pb.AssistantMessage:
        try:
            return await self._persist(prompt, model, output, bill, has_fallback=has_fallback)
        except (Overflow, PolicyStop):
            raise
        except ModelError as error:
            failure = error
        if may_be_conversation(failure):
            return await self._after_refusal(failure, prompt, output, bill)
        if prompt.has_waited and self._may_be_too_large(failure):
            return await self._after_repeated_failure(failure, prompt, output, bill)
        raise failure

    async def accepts(self, prompt: Prompt, model: str, bill: Bill) -> bool:
        """Sends a probe. It raises for a failure that says nothing about the request."""
        try:
            reply = await self._persist(prompt, model, Output(Unseen()), bill)
        except ModelError as error:
            if isinstance(error, Rejected) or may_be_conversation(error):
                return False
            if isinstance(error, Transient) and not is_outage(error):
                # The provider took the request. How well it then answered is not the question.
                return True
            raise
        bill.append(reply.usage)
        return reply.finish_reason != pb.FINISH_REASON_REFUSED

    async def _after_refusal(
        self, refusal: ModelError, prompt: Prompt, output: Output, bill: Bill
    ) -> pb.AssistantMessage:
        model = refusal.model
        if not await self._evidence.blames_conversation(prompt, model, bill):
            raise recast(refusal, ModelError)
        try:
            # The refusal may have been a passing one, or been for a tool that is now left out.
            return await self._persist(prompt, model, output, bill)
        except ModelError as error:
            raise (recast(error, Rejected) if may_be_conversation(error) else error) from None

    def _may_be_too_large(self, failure: ModelError) -> bool:
        """Some servers answer a request that they can never take with a 500, or a bare 429."""
        unclear = failure.status == 500 or (is_rate_limit(failure) and not failure.retry_delay)
        return bool(failure.outage) and unclear and not self._throttle.is_widespread(failure.model)

    async def _after_repeated_failure(
        self, failure: ModelError, prompt: Prompt, output: Output, bill: Bill
    ) -> pb.AssistantMessage:
        model, trivial = failure.model, replace(prompt, entries=[Entry(pb.Input(text=PROBE))])
        for _ in range(_ALTERNATIONS):
            bill.append((await self._persist(trivial, model, Output(Unseen()), bill, 0)).usage)
            try:
                return await self._persist(prompt, model, output, bill, 0)
            except ModelError as error:
                if (error.status, error.message) != (failure.status, failure.message):
                    raise
        self._throttle.served(model)
        raise recast(failure, Overflow)

    def _request(self, prompt: Prompt, model: str) -> Dialect:
        remedies = self._lessons.get(_lesson_key(prompt, model), frozenset())
        prompt = self._evidence.without_refused_tools(prompt, model)
        return self._dialect(self._provider, prompt, model, remedies)

    async def _persist(
        self,
        prompt: Prompt,
        model: str,
        output: Output,
        bill: Bill,
        retries: int | None = None,
        *,
        has_fallback: bool = False,
    ) -> pb.AssistantMessage:
        request, throttle, tries = self._request(prompt, model), self._throttle, 0
        retries = self._provider.retries if retries is None else retries
        while True:
            await throttle.admit(model, has_fallback=has_fallback)
            sent_at = time.monotonic()
            try:
                return await self._attempt(request, output, bill)
            except ModelError as error:
                failure = error
            except ProviderError as said:
                throttle.reached = True
                failure = said.classify(self._provider, prompt.profile)
                if remedy := _remedy(request, said, failure):
                    log.info("Asking %r again with %s", model, remedy.name)
                    remedies = request.remedies | {remedy}
                    request = self._dialect(self._provider, request.prompt, model, remedies)
                    continue
            self._describe(failure, model)
            if not isinstance(failure, Transient):
                raise failure
            queues = is_outage(failure) and throttle.failed(
                model, failure, prompt.cache_key, sent_at
            )
            if queues and retries:
                continue
            if (tries := tries + 1) > retries:
                if is_outage(failure):
                    throttle.mark_down(model)
                raise throttle.verdict(model, failure)
            if not failure.retry_delay:
                delay = min(
                    self._provider.retry_delay * 2 ** min(tries - 1, 30), MAX_BACKOFF_SECONDS
                )
                await asyncio.sleep(delay * random.uniform(0.75, 1))

    def _describe(self, failure: ModelError, model: str) -> None:
        """Makes a failure fit for the journal: named after its model, short, and with no secret."""
        message = f"{shorten(model, 200)}: {self._endpoint.scrub(failure.message)}"
        printable = "".join(c for c in shorten(message, MAX_MESSAGE_CHARACTERS) if c.isprintable())
        failure.model, failure.message = model, valid(printable)
        failure.args = (failure.message,)
        failure.__cause__ = failure.__context__ = None

    async def _attempt(self, request: Dialect, output: Output, bill: Bill) -> pb.AssistantMessage:
        output.restart()
        reader, context = request.reader(output), request.prompt.context
        seconds = self._provider.timeout
        accepted = functools.partial(self._throttle.accepted, request.model)
        try:
            async with self._slots, asyncio.timeout(seconds):
                for body in request.bodies(reader):
                    await self._endpoint.exchange(body, reader, accepted, context=context)
            message = request.reply(reader)
        except Exception as error:
            if reader.usage is not None:
                bill.append(reader.usage)
            if not isinstance(error, TimeoutError):
                raise
            problem = f"No whole reply came in {seconds:g} s: try again, or raise timeout."
            raise ModelError(Code.DEADLINE_EXCEEDED, "PROVIDER_TIMEOUT", problem) from None
        self._throttle.served(request.model)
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
    refused = failure.reason == "REQUEST_REJECTED"
    if refused or failure.reason == "PROFILE_REFUSED":
        for remedy, symptom in request.symptoms.items():
            if remedy not in request.remedies and said.says(symptom):
                return remedy
    # Servers refuse schemas in too many ways to recognise, so any refusal is tried without one.
    if request.schema and (refused or said.says(_SCHEMA_TROUBLE)):
        return None if isinstance(failure, PolicyStop) else Remedy.DROP_SCHEMA
    return None
