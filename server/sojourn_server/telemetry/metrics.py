"""Prometheus metrics. Every label's values come from the schema or the config, so they are few."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from sojourn import v1 as pb
from sojourn_server import background
from sojourn_server.config import Config, provider_of
from sojourn_server.core.machine import Round
from sojourn_server.engine.observers import Observer
from sojourn_server.errors import StartupError
from sojourn_server.store import SessionRef, Store, StoreError
from sojourn_server.store.backlog import backlog_of
from sojourn_server.store.notifications import Outcome
from sojourn_server.telemetry.words import TOOL_OUTCOME, TURN_STATUS

_QUICK = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SLOW = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_LAG_EVERY = 0.25
_COUNT_TIMEOUT = 2
_UNKNOWN = "(other)"
log = logging.getLogger(__name__)


class Metrics(Observer):
    def __init__(self, config: Callable[[], Config], store: Store) -> None:
        self._config = config
        self._resident: set[tuple[str, str]] = set()
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"sojourn_{name}", meaning, labels, registry=registry)

        def timer(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            name = f"sojourn_{name}_seconds"
            return Histogram(name, meaning, labels, registry=registry, buckets=buckets)

        self._turns = counter("turns", "Turns that have ended.", "agent", "status")
        self._tokens = counter("tokens", "Tokens as providers reported them.", "agent", "type")
        self._calls = counter("tool_calls", "Tool calls that have ended.", "outcome")
        self._waits = counter("waits", "Waits that have begun.", "kind")
        self._first = timer("first_token", "From a model call to its text.", _SLOW, "provider")
        self._commit = timer("commit", "Of a commit, with its time in the queue.", _QUICK)
        self._lag = timer("event_loop_lag", "How late a timer fires.", _QUICK)
        resident = Gauge("sojourn_resident_sessions", "Sessions in memory.", registry=registry)
        resident.set_function(lambda: len(self._resident))
        registry.register(_Standing(store, config))
        ProcessCollector(registry=registry)
        # By session, each model call under way: its provider and start, until its first token.
        self._replies: dict[int, tuple[str, float] | None] = {}

    @contextlib.asynccontextmanager
    async def serving(self, name: str, port: int) -> AsyncIterator[str]:
        try:
            server, _ = start_http_server(port, name.strip("[]"), self._registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StartupError(f"cannot serve metrics on {name}:{port}: {cause}") from None
        try:
            log.info("metrics are at http://%s/metrics", address := f"{name}:{server.server_port}")
            async with background.running(self._time_the_loop):
                yield address
        finally:
            await asyncio.to_thread(server.shutdown)
            server.server_close()

    async def _time_the_loop(self) -> None:
        while True:
            due = time.monotonic() + _LAG_EVERY
            await asyncio.sleep(_LAG_EVERY)
            self._lag.observe(max(0, time.monotonic() - due))

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        events, state = decided.events, decided.state
        self._resident.add(ref.name)
        if not events:
            return
        self._commit.observe(seconds)
        agent = state.agent.name if state.agent.name in self._config().agents else _UNKNOWN
        for event in events:
            match event.WhichOneof("kind"):
                case "reply_started":
                    self._replies[ref.key] = provider_of(state.model), time.monotonic()
                case "turn_finished":
                    self._turns.labels(agent, TURN_STATUS[event.turn_finished.result.status]).inc()
                case "tool_finished":
                    self._calls.labels(TOOL_OUTCOME[event.tool_finished.result.outcome]).inc()
                case "wait_started" if not event.wait_started.wait.child_session_id:
                    self._waits.labels(event.wait_started.wait.WhichOneof("kind")).inc()
        for cost in decided.costs:
            self._spend(agent, cost)
        if not (state.active and state.active.reply_effect):
            self._replies.pop(ref.key, None)

    def first_token(self, ref: SessionRef) -> None:
        if reply := self._replies.get(ref.key):
            provider, began = reply
            self._replies[ref.key] = None
            label = provider if provider in self._config().providers else _UNKNOWN
            self._first.labels(label).observe(time.monotonic() - began)

    def released(self, ref: SessionRef) -> None:
        self._resident.discard(ref.name)
        self._replies.pop(ref.key, None)

    def _spend(self, agent: str, usage: pb.Usage) -> None:
        for kind, count in (
            ("input", usage.input_tokens),
            ("output", usage.output_tokens),
            ("cached_input", usage.cached_input_tokens),
            ("cache_write", usage.cache_write_tokens),
            ("reasoning", usage.reasoning_tokens),
        ):
            if count:
                self._tokens.labels(agent, kind).inc(count)


class _Standing(Collector):
    """Asks the store at each scrape, since most sessions that wait are in no server's memory."""

    def __init__(self, store: Store, config: Callable[[], Config]) -> None:
        self._store = store
        self._config = config
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        """Runs on a thread. If the store or the loop is stuck, the other metrics still go out."""
        if self._config().webhooks or self._store.notifications.outcomes:
            yield self._webhook_outcomes()
        counting = asyncio.run_coroutine_threadsafe(self._count(), self._loop)
        try:
            yield from counting.result(_COUNT_TIMEOUT)
        except (StoreError, TimeoutError):
            counting.cancel()

    async def _count(self) -> list[GaugeMetricFamily]:
        meaning = "Sessions in the whole store that are running, waiting or paused."
        gauge = GaugeMetricFamily("sojourn_sessions", meaning, labels=["status"])
        for word in ("running", "waiting", "paused"):
            status = pb.SessionStatus.Value(f"SESSION_STATUS_{word.upper()}")
            gauge.add_metric([word], await self._store.directory.count(status))
        gauges = [gauge, *await self._count_worker_calls()] if self._config().workers else [gauge]
        return [*gauges, await self._count_notifications()] if self._config().webhooks else gauges

    def _webhook_outcomes(self) -> CounterMetricFamily:
        meaning = "Notifications that were delivered, put off for another try, or dropped."
        labels, counts = ["webhook", "outcome"], dict(self._store.notifications.outcomes)
        counter = CounterMetricFamily("sojourn_notifications", meaning, labels=labels)
        # An alert sees no increase in a count that begins at one.
        zeros = {(name, each): 0 for name in self._config().webhooks for each in get_args(Outcome)}
        for values, count in (zeros | counts).items():
            counter.add_metric(values, count)
        return counter

    async def _count_notifications(self) -> GaugeMetricFamily:
        meaning = "Notifications in the whole store that are still owed."
        gauge = GaugeMetricFamily("sojourn_notifications_owed", meaning, labels=["webhook"])
        owed = await self._store.notifications.owed()
        for name in self._config().webhooks:
            gauge.add_metric([name], sum(each.total for each in owed if each.webhook == name))
        return gauge

    async def _count_worker_calls(self) -> list[GaugeMetricFamily]:
        meaning = "Calls in the whole store that wait for a worker, or run in one."
        calls = GaugeMetricFamily("sojourn_worker_calls", meaning, labels=["workers", "status"])
        meaning = "How long the oldest call that no worker has taken has waited."
        wait = GaugeMetricFamily("sojourn_worker_wait_seconds", meaning, labels=["workers"])
        for name in self._config().workers:
            backlog = await backlog_of(self._store.database, name)
            calls.add_metric([name, "waiting"], backlog.waiting)
            calls.add_metric([name, "running"], backlog.running)
            wait.add_metric([name], backlog.longest_wait)
        return [calls, wait]
