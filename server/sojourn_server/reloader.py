"""Reads a running server's config again, and swaps it in whole or not at all.

    read and load, on a thread -> connect -> swap, with no await -> end revoked streams

Nothing that serves a request is touched before the swap, and the swap cannot fail.
"""

import asyncio
import importlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sojourn import v1 as pb
from sojourn_server import cautions, loading
from sojourn_server.access.gate import Gate
from sojourn_server.clock import bare_context
from sojourn_server.config import Config, Source, changes, faults, files
from sojourn_server.config.origin import Origin
from sojourn_server.effects.code import revisions
from sojourn_server.effects.generation import Generation, Generations
from sojourn_server.engine.webhooks.notifier import Notifier
from sojourn_server.engine.workers.roster import Roster
from sojourn_server.errors import ConfigRefused, StartupError, shutting_down
from sojourn_server.providers.bindings import Bindings, Prepared
from sojourn_server.store import StoreError
from sojourn_server.store.leases import Leases
from sojourn_server.text import shorten, valid
from sojourn_server.transports import tls
from sojourn_server.transports.addresses import check_addresses

if TYPE_CHECKING:
    from sojourn_server.effects.receiver import Receiver

LOOK_EVERY = 0.25
LOAD_TIMEOUT = 60
"""An import that hangs for so many seconds is a fault, or no later reload would get its turn."""
_MAX_LINES = 1000
_MAX_LINE_CHARS = 500
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Followers:
    """The parts of a server that outlast a generation, and must be told of the next."""

    generations: Generations
    gate: Gate
    bindings: Bindings
    roster: Roster
    certificates: tls.Certificates | None
    limits: Callable[[Config], None]
    changed: Callable[[str], None]
    """It wakes the sessions that wait for something which a config can give."""
    leases: Leases
    notifier: Notifier


class _Candidate(NamedTuple):
    generation: Generation
    access: loading.Access
    providers: Prepared
    needs_restart: list[str]
    receivers: Mapping[str, "Receiver"]


class Reloader:
    def __init__(self, origin: Origin, stamps: files.Stamps, followers: Followers) -> None:
        """`stamps` are those of the files that the running config has read."""
        self.address = ""
        self.origin = origin
        self._accepted = self._tried = stamps
        self._followers = followers
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[pb.NodeReload]] = set()
        self._closed = False

    async def reload(
        self, source: Config | Source | None = None, overrides: Mapping[str, Any] | None = None
    ) -> pb.NodeReload:
        """A refusal is in the answer. The reload goes on if its caller is cancelled."""
        if self._closed:
            raise shutting_down()
        # The jobs that it starts outlive its caller, and must keep nothing of that caller's.
        work, context = self._in_turn(source, overrides or {}), bare_context()
        self._tasks.add(task := asyncio.create_task(work, context=context))
        task.add_done_callback(self._tasks.discard)
        await asyncio.wait([task])
        if task.cancelled():
            raise shutting_down()
        return task.result()

    async def keep_watching(self) -> None:
        """Reloads when a file has changed and then stood still, as one half saved does not."""
        seen = None
        while not self._closed:
            await asyncio.sleep(LOOK_EVERY)
            tried, last = self._tried, seen
            seen = await asyncio.to_thread(files.restamped, tried)
            if tried != seen == last and tried is self._tried and not (self._tasks or self._closed):
                await self.reload()

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _in_turn(
        self, source: Config | Source | None, overrides: Mapping[str, Any]
    ) -> pb.NodeReload:
        async with self._one_at_a_time:
            stamps: files.Stamps = {}
            try:
                answer = await self._attempt(self.origin.changed_to(source, overrides), stamps)
            except ConfigRefused as refusal:
                answer = pb.NodeReload(faults=_lines(refusal.faults))
            except StoreError as error:
                answer = pb.NodeReload(faults=_lines([f"try again: {error}"]))
            finally:
                self._tried = stamps
            answer.address = self.address
            answer.generation = self._followers.generations.current.number
            _log(answer)
            return answer

    async def _attempt(self, origin: Origin, stamps: files.Stamps) -> pb.NodeReload:
        followers, running = self._followers, self._followers.generations.current
        with faults.all_named(), files.noting(stamps):
            try:
                async with asyncio.timeout(LOAD_TIMEOUT):
                    candidate = await asyncio.to_thread(self._load, origin, running)
            except TimeoutError:
                raise StartupError(f"its files and imports took over {LOAD_TIMEOUT} s") from None
        generation, config = candidate.generation, candidate.generation.config
        try:
            await generation.open()
            await followers.roster.read_offers(generation)
        except BaseException:
            followers.generations.retire(generation)
            raise
        self._swap(candidate)
        accepted, self._accepted, self.origin = self._accepted, stamps, origin
        await followers.gate.end_revoked_streams()
        await followers.leases.run(revisions(config))

        def names(paths: Iterable[Path]) -> list[str]:
            folder = Path(config.folder)
            return [str(p.relative_to(folder) if p.is_relative_to(folder) else p) for p in paths]

        warnings = [*cautions.of_config(config)]
        warnings += cautions.unknown_shown_tools(generation.code.policy())
        for warning in warnings:
            log.warning("%s", warning)
        edited = [path for path in files.edited(accepted, stamps) if path != origin.file]
        return pb.NodeReload(
            changed=_lines(changes.differences(running.config, config) + names(edited)),
            needs_restart=_lines(candidate.needs_restart + names(files.outdated_modules(stamps))),
            warnings=_lines([*warnings, *cautions.missing_tools(config, generation.code)]),
        )

    def _load(self, origin: Origin, running: Generation) -> _Candidate:
        """What it returns is whole only if it has reported no fault."""
        followers = self._followers
        importlib.invalidate_caches()
        # A part that is inherited imports nothing, though its code may have been edited.
        for path in filter(files.is_module, self._accepted):
            files.noted(path)
        config, needs_restart = changes.for_running_server(origin.read(), running.config)
        check_addresses(config, bind=False)
        access = loading.access(config, followers.gate.callers)
        generation = Generation(config, followers.changed, running)
        generation.load_models()
        providers = followers.bindings.prepare(config, generation.models)
        return _Candidate(generation, access, providers, needs_restart, loading.receivers(config))

    def _swap(self, candidate: _Candidate) -> None:
        followers, generation = self._followers, candidate.generation
        followers.roster.follow(generation)
        followers.generations.advance(generation)
        followers.bindings.follow(candidate.providers, generation)
        followers.gate.callers, credentials = candidate.access
        if followers.certificates and credentials:
            followers.certificates.follow(credentials)
        followers.notifier.follow(candidate.receivers)
        followers.limits(generation.config)
        followers.changed("the config")


def _lines(lines: Sequence[str]) -> list[str]:
    unique = list(dict.fromkeys(lines))[:_MAX_LINES]
    return [shorten(valid(line), _MAX_LINE_CHARS) for line in unique]


def _log(answer: pb.NodeReload) -> None:
    for fault in answer.faults:
        log.error("the config is refused, and generation %d stays: %s", answer.generation, fault)
    if not answer.faults:
        changed = ", ".join(answer.changed) or "nothing"
        log.info("the config is reloaded as generation %d. Changed: %s", answer.generation, changed)
    if answer.needs_restart:
        log.warning("these stay as they were until a restart: %s", ", ".join(answer.needs_restart))
