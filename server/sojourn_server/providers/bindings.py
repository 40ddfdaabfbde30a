"""The providers that are bound now, and the one way that the engine reaches them."""

import asyncio
import contextlib
import copy
import functools
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar, cast

from sojourn import v1 as pb
from sojourn.text import traceback_of
from sojourn_server.config import Config, faults
from sojourn_server.config.bindings import Binding
from sojourn_server.core import schemas
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.hooks import Answer, Assignment
from sojourn_server.models import Models
from sojourn_server.providers import calls, readings, sections
from sojourn_server.providers.base import (
    CheckProvider,
    EvidenceProvider,
    Participant,
    Provider,
    Required,
)
from sojourn_server.providers.builtin.command import Command
from sojourn_server.providers.builtin.judges import Judge
from sojourn_server.providers.readings import Judged
from sojourn_server.providers.results import (
    ProviderRefused,
    ProviderUnavailable,
    Trouble,
    Unavailable,
)
from sojourn_server.shares import Slots
from sojourn_server.text import describe

T = TypeVar("T")
_Given = Provider | Callable[..., Any]
log = logging.getLogger(__name__)


class _Bound(NamedTuple):
    provider: Provider
    unsubscribe: Callable[[], object]
    timeout: float
    places: Slots
    generation: AbstractContextManager[object]
    """A call stays within it, since a judge asks that generation's models."""
    tenure: object
    """A reload passes it on, so calls under way end as they began. `bind` does not."""


class Prepared(NamedTuple):
    """The providers for a new config."""

    config: Config
    configured: Mapping[str, Provider]
    readapted: Mapping[str, tuple[_Given, Provider]]
    """What the program has bound, as it was given and as it fits the new config."""


class _Use(NamedTuple):
    """What a call relies on from start to end."""

    pin: pb.Pin
    bound: _Bound


class Bindings:
    """`bind` and `unbind` are for the program that embeds the server, from any thread."""

    def __init__(
        self,
        config: Config,
        models: Models,
        on_change: Callable[[str], None],
        generation: AbstractContextManager[object] | None = None,
    ) -> None:
        """`on_change` is called on the server's loop when a provider comes, goes or changes."""
        self._on_change = on_change
        self._config = config
        self._generation = generation or contextlib.nullcontext()
        self._configured = sections.build(config, models)
        # What the program has bound or unbound outweighs the config, also after a reload.
        self._by_program: dict[str, _Given | None] = {}
        self._bound: dict[str, _Bound] = {}
        self._binding = threading.RLock()
        self._calls: dict[calls.ProviderCall, Sequence[_Use]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    async def start(self) -> None:
        """Called on the server's loop, before any request."""
        for name, provider in self._configured.items():
            self._replace(name, self._bind(name, provider))
        self._loop = asyncio.get_running_loop()

    def prepare(self, config: Config, models: Models) -> Prepared:
        """Raises StartupError, and changes nothing."""
        configured, readapted = sections.build(config, models), {}
        for name, given in self._by_program.copy().items():
            with faults.apart(), sections.named_in_errors(f"the bound provider {name!r}"):
                if given is not None:
                    readapted[name] = given, sections.adapt(config, name, given)
        return Prepared(config, configured, readapted)

    def follow(self, prepared: Prepared, generation: AbstractContextManager[object]) -> None:
        with self._binding:
            self._config, self._generation = prepared.config, generation
            for name in {*self._configured, *prepared.configured} - self._by_program.keys():
                provider, earlier = prepared.configured.get(name), self._bound.get(name)
                self._replace(
                    name, None if provider is None else self._bind(name, provider, earlier)
                )
            for name, (given, provider) in prepared.readapted.items():
                if self._by_program[name] is given:
                    self._replace(name, self._bind(name, provider, self._bound[name]))
            self._configured = dict(prepared.configured)

    def bind(self, name: str, provider: Provider | Callable[..., Any]) -> None:
        """Binds a provider or a plain function, in place of whatever had the name."""
        with self._binding:
            self._replace(name, self._bind(name, sections.adapt(self._config, name, provider)))
            self._by_program[name] = provider

    def _bind(self, name: str, provider: Provider, earlier: _Bound | None = None) -> _Bound:
        section = self._config.checks.get(name) or self._config.evidence.get(name) or Binding()
        unsubscribe = provider.subscribe(functools.partial(self._announce, name))
        places, tenure = (earlier.places, earlier.tenure) if earlier else (Slots(0), object())
        places.resize(section.max_parallel)
        # To run out of time is a command's verdict, which it must be left to give.
        timeout = section.timeout + (calls.SETTLE_SECONDS if isinstance(provider, Command) else 0)
        return _Bound(provider, unsubscribe, timeout, places, self._generation, tenure)

    def unbind(self, name: str) -> None:
        """Aborts its calls. Instances that need the name wait until it is bound again."""
        with self._binding:
            self._replace(name, None)
            self._by_program[name] = None

    def __getitem__(self, name: str) -> Provider:
        return self._bound[name].provider

    def _replace(self, name: str, bound: _Bound | None) -> None:
        with self._binding:
            if earlier := self._bound.get(name):
                earlier.unsubscribe()
            if bound:
                self._bound[name] = bound
            else:
                self._bound.pop(name, None)
        self._announce(name)

    def _announce(self, name: str) -> None:
        if loop := self._loop:
            with contextlib.suppress(RuntimeError):  # The server has just stopped.
                loop.call_soon_threadsafe(self._changed, name)

    def _changed(self, name: str) -> None:
        for call, uses in self._calls.items():
            if lost := self._lost([use for use in uses if use.pin.provider == name]):
                call.abort(str(lost))
        self._on_change(name)

    def admits_all(self, name: str) -> bool:
        """Whether it is a check with no `admit` of its own, so that nobody need ask it."""
        provider = bound.provider if (bound := self._bound.get(name)) else None
        admit = provider.admit if isinstance(provider, CheckProvider) else None
        return getattr(admit, "__func__", None) is CheckProvider.admit

    def problem(self, pin: pb.Pin) -> str | None:
        """Says in stable words why this pin's provider cannot be used. It never raises."""
        return self._problem(pin, self._bound.get(pin.provider))

    def _problem(self, pin: pb.Pin, bound: _Bound | None) -> str | None:
        subject = f"the provider {pin.provider!r}"
        if bound is None:
            return f"{subject} is not bound"
        try:
            if bound.provider.disposed:
                return f"{subject} has been disposed"
            if isinstance(available := bound.provider.available(), Unavailable):
                return f"{subject} is not available: {readings.bounded(available.reason)}"
            if not available:
                return f"{subject} is not available"
            if pin.pin_json and not bound.provider.accepts(schemas.parse(pin.pin_json)):
                return f"{subject} does not accept the pin that this instance was opened with"
        except (Exception, SystemExit) as error:
            log.debug("%s is broken", subject, exc_info=True)
            return f"{subject} is broken: it raised {type(error).__name__}"
        return None

    async def pin(
        self, name: str, settings: Mapping[str, Any], participant: Participant | None = None
    ) -> pb.Pin:
        """Gives a pin that has `provider`, `pin_json` and `requires` set."""
        use = self._use(pb.Pin(provider=name), Provider)
        provider = use.bound.provider

        async def work() -> pb.Pin:
            whose, own = copy.deepcopy((participant, settings))
            made = await (provider.pin_for(whose, own) if whose else provider.pin(own))
            return readings.pinned(name, provider, made)

        return await self._call([use], work)

    async def admit(self, pin: pb.Pin, assignment: Assignment) -> pb.CheckRecord | None:
        """Lets a check refuse the opening of an assignment, or record what it requires."""
        use = self._use(pin, CheckProvider)
        check = cast(CheckProvider, use.bound.provider)

        async def work() -> pb.CheckRecord | None:
            result = await check.admit(schemas.parse(pin.pin_json), assignment)
            return readings.recorded(pin.provider, result)

        return await self._call([use], work)

    async def check(self, pin: pb.Pin, answer: Answer, required: Sequence[pb.Pin]) -> Judged:
        """Raises only ProviderUnavailable, also if it or a requirement went away meanwhile."""
        use, others = self._use(pin, CheckProvider), [self._use(p, Provider) for p in required]
        check = cast(CheckProvider, use.bound.provider)

        async def work() -> Judged:
            given = {p.provider: Required(b.provider, schemas.parse(p.pin_json)) for p, b in others}
            return readings.judged(await check.check(schemas.parse(pin.pin_json), answer, given))

        try:
            return await self._call([use, *others], work)
        except ProviderRefused as refusal:
            raise ProviderUnavailable(pin.provider, str(refusal)) from None

    def judge_prompt(self, pin: pb.Pin, answer: Answer) -> Prompt | None:
        """What `check` would ask a model, if this pin's provider is a judge that can be used."""
        bound = self._bound.get(pin.provider)
        if bound and isinstance(bound.provider, Judge) and pin.pin_json and not self.problem(pin):
            return bound.provider.prompt(schemas.parse(pin.pin_json), answer)
        return None

    async def acquire(self, pin: pb.Pin, assignment: Assignment) -> tuple[str | None, pb.Citation]:
        """The value as JSON, or None where it is absent, and a citation with no `input`."""
        use = self._use(pin, EvidenceProvider)
        evidence = cast(EvidenceProvider, use.bound.provider)

        async def work() -> tuple[str | None, pb.Citation]:
            result = await evidence.acquire(schemas.parse(pin.pin_json), assignment)
            return readings.found(pin.provider, result)

        return await self._call([use], work)

    def _use(self, pin: pb.Pin, kind: type[Provider]) -> _Use:
        bound = self._bound.get(pin.provider)
        problem = self._problem(pin, bound)
        if bound and not problem and isinstance(bound.provider, kind):
            return _Use(pin, bound)
        problem = problem or f"the provider {pin.provider!r} is no {kind.__name__}"
        raise ProviderUnavailable(pin.provider, problem)

    def _lost(self, uses: Sequence[_Use]) -> ProviderUnavailable | None:
        for pin, bound in uses:
            now = self._bound.get(pin.provider)
            if problem := self._problem(pin, now):
                return ProviderUnavailable(pin.provider, problem)
            if now is None or now.tenure is not bound.tenure:
                problem = f"the provider {pin.provider!r} was replaced while it was at work"
                return ProviderUnavailable(pin.provider, problem)
        return None

    async def _call(self, uses: Sequence[_Use], work: Callable[[], Awaitable[T]]) -> T:
        name, bound = uses[0].pin.provider, uses[0].bound
        with bound.generation:
            async with bound.places:
                if lost := self._lost(uses):
                    raise lost
                call = calls.ProviderCall(work)
                self._calls[call] = uses
                call.settled.add_done_callback(lambda _: self._calls.pop(call))
                for use in uses:
                    use.bound.provider._track(call)
                value, error = await call.outcome(bound.timeout)
        if lost := self._lost(uses):
            raise lost
        if error is None:
            return cast(T, value)
        worded = type(error) in (Trouble, ProviderRefused)
        level = logging.DEBUG if worded else logging.WARNING
        log.log(level, "the provider %r failed\n%s", name, traceback_of(error))
        why = readings.bounded(error) if worded else describe(error)
        if isinstance(error, ProviderRefused):
            raise ProviderRefused(f"the provider {name!r} refused: {why}")
        usage = error.usage if isinstance(error, Trouble) else None
        raise ProviderUnavailable(name, f"the provider {name!r} gave no answer: {why}", usage)

    async def close(self) -> None:
        """Aborts what is in flight, and waits a bounded time for it to settle."""
        self._loop = None
        for name in list(self._bound):
            self.unbind(name)
        await calls.abort(self._calls, "the server is stopping")
