"""Gets one reply on one account with a provider, through retries, remedies and probes."""

import asyncio
import functools
import logging
import random
import re
import time
from collections.abc import Awaitable, Hashable
from dataclasses import replace
from typing import Self

from sojourn import v1 as pb
from sojourn_server.config.credentials import masked
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.core.sent import Sent
from sojourn_server.errors import Code, forget_frames
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.endpoint import Endpoint
from sojourn_server.models.evidence import PROBE_TOKENS, Evidence, filled_of, setup_of, trivial_of
from sojourn_server.models.failures import (
    ProviderError,
    as_rejection,
    is_like,
    is_outage,
    is_rate_limit,
    may_be_conversation,
    recast,
)
from sojourn_server.models.history import ProviderState
from sojourn_server.models.options import layers_of
from sojourn_server.models.output import Output
from sojourn_server.models.prompt import (
    ModelError,
    Overflow,
    PolicyStop,
    Rejected,
    Transient,
    Unanswered,
    Unseen,
)
from sojourn_server.models.reader import Reader
from sojourn_server.models.tabs import TAB, Tab
from sojourn_server.models.throttle import LONGEST_TRIAL_PAUSE, Throttle
from sojourn_server.models.writing import Body
from sojourn_server.shares import TENANT
from sojourn_server.slices import sliced
from sojourn_server.text import shorten, valid

log = logging.getLogger(__name__)

MAX_LESSONS = 1024
MAX_MESSAGE_CHARACTERS = 800
MAX_BACKOFF_SECONDS = 8
_CHECK_SECONDS = 5
# A strained server, or one whose allowance of tokens is nearly spent, also fails only large
# requests. So size is blamed for an error, or anything for a sign of load, only once it has lasted.
_STRAIN_SECONDS = 60
_BUSY_SECONDS = 240
_DISGUISES = ("PROVIDER_ERROR", "PROVIDER_RATE_LIMITED", "PROVIDER_DROPPED")
_PLAINLY_BUSY = re.compile(r"overload|capacity", re.IGNORECASE)
_SCHEMA_TROUBLE = r"schema|response_format|grammar|json_validate"


class Account:
    """Holds what has been learned of the account's allowance, and of what its models refuse."""

    def __init__(
        self, provider: Provider, endpoint: Endpoint, dialect: type[Dialect], tenant: str
    ) -> None:
        self._whose = f" for a key of the tenant {tenant!r}" if tenant else ""
        self._provider = provider
        self._endpoint = endpoint
        self._dialect = dialect
        self._throttle = Throttle(lambda: endpoint.reached, self._whose)
        self._evidence = Evidence(self.accepts)
        self._broken: dict[Hashable, tuple[float, ModelError]] = {}
        # This remembers the remedies that worked for a model and an output schema, so that the
        # model refuses only once.
        self._lessons: dict[tuple[str, int], frozenset[Remedy]] = {}

    def inherit(self, earlier: Self) -> None:
        """Starts from a copy of what is known of another account."""
        self._throttle.inherit(earlier._throttle)
        self._evidence.inherit(earlier._evidence)
        self._broken, self._lessons = dict(earlier._broken), dict(earlier._lessons)

    def refused_tools(self, prompt: Prompt, model: str) -> list[str]:
        kept = {tool.name for tool in self._evidence.without_refused_tools(prompt, model).tools}
        return [tool.name for tool in prompt.tools if tool.name not in kept]

    def close(self) -> None:
        self._evidence.close()

    def render(self, prompt: Prompt, model: str) -> bytes:
        request = self._request(prompt, model)
        request.extra, request.hosted_tools = masked([request.extra, request.hosted_tools])
        return bytes(request.body())

    def first_request(self, prompt: Prompt) -> Sent:
        model = prompt.profile.model
        remedies = self._lessons.get(_lesson_key(prompt, model), frozenset())
        prompt = self._evidence.without_refused_tools(prompt, model)
        return self._endpoint.scribe.foresee(self._dialect, prompt, remedies)

    async def complete(
        self, prompt: Prompt, model: str, output: Output, *, has_fallback: bool
    ) -> pb.AssistantMessage:
        if prompt.is_probe:
            return await self._persist(prompt, model, output)
        broken = self._broken.get(setup_of(prompt, model)) if self._broken else None
        if broken and has_fallback and time.monotonic() < broken[0]:
            raise recast(broken[1], ModelError)
        try:
            reply = await self._persist(prompt, model, output, has_fallback=has_fallback)
        except (Overflow, PolicyStop):
            raise
        except ModelError as failure:
            forget_frames(failure)
            reply = await self._look_into(failure, prompt, output)
        self._evidence.note_served(prompt)
        if broken and self._broken.pop(setup_of(prompt, model), None):
            log.warning("the model %r works again%s", model, self._whose)
        return reply

    async def _look_into(
        self, failure: ModelError, prompt: Prompt, output: Output
    ) -> pb.AssistantMessage:
        """Raises the failure as what it proves to be, unless a trial brings the reply after all."""
        model = failure.model
        if output.length:
            # The provider took the request, since it began to answer.
            raise recast(failure, ModelError) if isinstance(failure, Rejected) else failure
        if may_be_conversation(failure):
            if await self._evidence.blames_conversation(prompt, model):
                return await self._cross_check(failure, prompt, trivial_of(prompt), output)
        elif self._may_be_disguised(failure):
            return await self._unmask(failure, prompt, output)
        elif failure.reason not in ("BAD_API_KEY", "QUOTA_EXHAUSTED"):
            raise failure
        self._note_broken(failure, prompt)
        raise recast(failure, ModelError) from None

    def _note_broken(self, failure: ModelError, prompt: Prompt) -> None:
        """Sends the requests with this setup straight to any fallback for a while."""
        if len(self._broken) >= MAX_LESSONS:
            self._broken.clear()
        if (setup := setup_of(prompt, failure.model)) not in self._broken:
            log.warning("the model %r fails (%s)%s", failure.model, failure.reason, self._whose)
        self._broken[setup] = time.monotonic() + LONGEST_TRIAL_PAUSE, recast(failure, ModelError)

    async def accepts_briefly(self, prompt: Prompt, model: str, refusal: ModelError | None) -> bool:
        """Sends a probe that asks for as short a reply as the model allows."""
        whole = replace(prompt, output_schema_json="", is_probe=True)
        brief = replace(whole, profile=pb.Profile(model=model, max_output_tokens=PROBE_TOKENS))
        # An option such as a budget for thinking may rule out so low a limit.
        agent, trivial = prompt.settings, trivial_of(brief)
        if any(layers_of(self._provider, agent, model)):
            takes_limit = functools.partial(self.accepts, trivial, model)
            if not await self._evidence.share(setup_of(brief, model), takes_limit):
                return await self.accepts(whole, model, refusal)
        return await self.accepts(brief, model, refusal)

    async def accepts(self, prompt: Prompt, model: str, refusal: ModelError | None = None) -> bool:
        """Sends a probe. It raises for a failure that says nothing about the request."""
        try:
            reply = await self._persist(
                prompt, model, Output(Unseen()), refusal=refusal, probing=True
            )
        except ModelError as error:
            forget_frames(error)
            if isinstance(error, Rejected) or may_be_conversation(error) or is_like(error, refusal):
                return False
            if isinstance(error, Transient) and not is_outage(error):
                # The provider took the request. How well it then answered is not the question.
                return True
            raise
        return reply.finish_reason != pb.FINISH_REASON_REFUSED

    def _may_be_disguised(self, failure: ModelError) -> bool:
        """Some servers give a 5xx, a bare 429 or a broken stream for what they can never take."""
        if isinstance(failure, Unanswered):
            return True
        if not failure.outage or failure.retry_delay or not self._throttle.is_well(failure.model):
            return False
        return failure.reason in _DISGUISES and not _PLAINLY_BUSY.search(failure.message)

    async def _unmask(
        self, failure: ModelError, prompt: Prompt, output: Output
    ) -> pb.AssistantMessage:
        """What looks like an outage stays one, until the content or the size proves its cause."""
        model, lasted = failure.model, self._evidence.note_failing(prompt)
        unclear = failure.reason == "PROVIDER_ERROR" and failure.status in (0, 500)
        if failure.outage and not unclear and lasted < _BUSY_SECONDS:
            raise failure
        if await self.accepts_briefly(prompt, model, failure):
            raise failure
        filled = filled_of(prompt)
        if await self.accepts_briefly(filled, model, failure):
            return await self._cross_check(failure, prompt, filled, output)
        # Outside a conversation the caller only asks for less, which costs nobody any context.
        if failure.outage and prompt.cache_key and lasted < _STRAIN_SECONDS:
            raise failure
        try:
            return await self._cross_check(failure, prompt, trivial_of(prompt), output)
        except Rejected as rejection:
            raise recast(rejection, Overflow) from None

    async def _cross_check(
        self, failure: ModelError, prompt: Prompt, control: Prompt, output: Output
    ) -> pb.AssistantMessage:
        """Blames the conversation only if it is refused each time, and the control never is."""
        model, evidence = failure.model, self._evidence
        for passes in evidence.trials:
            if passes:
                if await self.accepts(control, model, failure):
                    continue
                evidence.note_erratic()
                raise failure if failure.outage else recast(failure, ModelError)
            try:
                reply = await self._persist(prompt, model, output, refusal=failure)
            except ModelError as error:
                forget_frames(error)
                if not (may_be_conversation(error) or is_like(error, failure)):
                    raise
            else:
                # Leaving out a tool explains why it passes now. Otherwise it is chance.
                if evidence.without_refused_tools(prompt, model) is prompt:
                    evidence.note_erratic()
                return reply
        raise as_rejection(failure)

    async def _check_health(self, failure: ModelError, prompt: Prompt) -> None:
        """Marks the model as down, unless the failure may be this request's own and proves so."""
        model, throttle = failure.model, self._throttle

        async def probe() -> bool:
            profile = pb.Profile(model=model, max_output_tokens=PROBE_TOKENS)
            request = self._request(
                trivial_of(Prompt(profile, "", [], context=prompt.context)), model
            )
            try:
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._attempt(request, request.reader(Output(Unseen())), probing=True)
            except (ModelError, ProviderError, TimeoutError):
                throttle.mark_down(model)
                return False
            return True

        limited = failure.retry_delay or (is_rate_limit(failure) and throttle.is_widespread(model))
        if limited or failure.reason == "PROVIDER_UNREACHABLE":
            throttle.mark_down(model)
        else:
            # A probe that ended before this failure says nothing about it.
            await self._evidence.share(model, probe, seconds=0)

    def _request(self, prompt: Prompt, model: str) -> Dialect:
        remedies = self._lessons.get(_lesson_key(prompt, model), frozenset())
        prompt = self._evidence.without_refused_tools(prompt, model)
        return self._dialect(self._provider, prompt, model, remedies)

    async def _persist(
        self,
        prompt: Prompt,
        model: str,
        output: Output,
        *,
        has_fallback: bool = False,
        refusal: ModelError | None = None,
        probing: bool = False,
    ) -> pb.AssistantMessage:
        """Asks again after a passing failure, unless that is like the refusal being looked into."""
        make = functools.partial(self._request, prompt, model)
        request, throttle, tries = await sliced(make) if prompt.tools else make(), self._throttle, 0
        retries = self._provider.retries
        while True:
            await throttle.admit(model, has_fallback=has_fallback)
            reader, sent_at = request.reader(output), time.monotonic()
            try:
                return await self._attempt(request, reader, probing=probing or prompt.is_probe)
            except ModelError as error:
                failure = error
            except ProviderError as said:
                failure = said.classify(self._provider, prompt.profile)
                if remedy := _remedy(request, said, failure):
                    log.info("Asking %r again with %s", model, remedy.name)
                    remedies = request.remedies | {remedy}
                    request = self._dialect(self._provider, request.prompt, model, remedies)
                    continue
            self._describe(failure, request, reader)
            if not isinstance(failure, Transient) or is_like(failure, refusal):
                raise failure
            # Credentials may be one tenant's own, so their failure says nothing of the model.
            shared = is_outage(failure) and failure.reason != "CREDENTIALS_UNAVAILABLE"
            if shared and throttle.failed(model, failure, prompt.cache_key, sent_at) and retries:
                continue
            tries += 1
            if shared and (tries > retries or throttle.looks_down(model)):
                await self._check_health(failure, prompt)
            if tries > retries:
                raise throttle.verdict(model, failure)
            if not failure.retry_delay:
                delay = min(
                    self._provider.retry_delay * 2 ** min(tries - 1, 30), MAX_BACKOFF_SECONDS
                )
                await asyncio.sleep(delay * random.uniform(0.75, 1))

    def _describe(self, failure: ModelError, request: Dialect, reader: Reader) -> None:
        """Makes a failure fit for the journal: named after its model, short, and with no secret."""
        message = f"{shorten(request.model, 200)}: {failure.message}"
        failure.model = request.model
        failure.message = self._quotable(message, request, reader, MAX_MESSAGE_CHARACTERS)
        failure.request_id = self._quotable(
            reader.request_id or failure.request_id, request, reader
        )
        failure.args = (failure.message,)
        failure.__cause__ = failure.__context__ = failure.__traceback__ = None

    def _quotable(self, words: str, request: Dialect, reader: Reader, most: int = 200) -> str:
        scrubbed = self._endpoint.scrub(words, [*request.secrets, *reader.secrets])
        return valid("".join(c for c in shorten(scrubbed, most) if c.isprintable()))

    async def _attempt(
        self, request: Dialect, reader: Reader, *, probing: bool
    ) -> pb.AssistantMessage:
        reader.output.restart()
        context = request.prompt.context
        seconds = self._provider.timeout
        accepted = functools.partial(self._throttle.accepted, request.model)
        sent_at = time.monotonic()

        async def record(tab: Tab, body: Body) -> None:
            tab.note(await self._endpoint.scribe.take_down(request, body))

        def exchange(body: Body) -> Awaitable[None]:
            send = functools.partial(
                self._endpoint.exchange, body, reader, accepted, context=context
            )
            if (tab := TAB.get()) is None:
                return send()
            if not probing:
                send = functools.partial(send, sending=functools.partial(record, tab))
            uses = request.unreported_uses()
            return tab.count(
                request.prompt, request.model, reader, send, probing=probing, uses=uses
            )

        if not self._endpoint.slots.has_room(TENANT.get()) and (tab := TAB.get()):
            tab.wait_in_line()
        try:
            async with self._endpoint.slots, asyncio.timeout(seconds):
                message = await request.ask(reader, exchange)
        except TimeoutError:
            problem = f"No whole reply came in {seconds:g} s: try again, or raise timeout."
            raise ModelError(Code.DEADLINE_EXCEEDED, "PROVIDER_TIMEOUT", problem) from None
        self._throttle.served(request.model, sent_at)
        if message.finish_reason == pb.FINISH_REASON_REFUSED:
            message.refusal = self._endpoint.scrub(
                message.refusal, [*request.secrets, *reader.secrets]
            )
            message.provider_request_id = self._quotable(reader.request_id, request, reader)
        slots, fresh = reader.kept(), Remedy.DROP_REASONING in request.remedies
        if slots or fresh:
            message.provider_state = ProviderState(request.api, slots, fresh).encode()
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
