"""Builds a server's parts, gives each its collaborators, and starts them in order."""

import asyncio
import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from typing import NamedTuple

from sojourn_server import background, cautions, heap, loading
from sojourn_server.access.gate import Gate
from sojourn_server.access.quotas import Quotas
from sojourn_server.api import service
from sojourn_server.api.conversations import Conversations
from sojourn_server.api.creation import Creation
from sojourn_server.api.end_users import EndUsers
from sojourn_server.api.erasure import Erasures
from sojourn_server.api.exports import Exports
from sojourn_server.api.imports import Imports
from sojourn_server.api.inspection import Inspection
from sojourn_server.api.listings import SessionLists
from sojourn_server.api.notices import Bell, TenantFeed
from sojourn_server.api.operations import Operations
from sojourn_server.api.past_requests import PastRequests
from sojourn_server.api.reads import Reads
from sojourn_server.api.reloads import Reloads
from sojourn_server.api.search import Search
from sojourn_server.api.tenant_search import TenantSearch
from sojourn_server.api.transfer import Transfers
from sojourn_server.api.usage import Usage
from sojourn_server.api.work import Work
from sojourn_server.api.workflows import Workflows
from sojourn_server.config import Config, faults
from sojourn_server.config.files import Stamps
from sojourn_server.config.origin import Origin
from sojourn_server.effects.code import revisions
from sojourn_server.effects.generation import Generation, Generations
from sojourn_server.effects.runners import Runners, runners
from sojourn_server.engine.crashes.inquest import Inquest
from sojourn_server.engine.facts import FactFinder
from sojourn_server.engine.fast_forward import FastForward
from sojourn_server.engine.host import Host
from sojourn_server.engine.observers import Observers
from sojourn_server.engine.purge import Purger
from sojourn_server.engine.scheduler import Alarm, Scheduler
from sojourn_server.engine.spending import Spending
from sojourn_server.engine.upkeep import Upkeep
from sojourn_server.engine.waker import Waker
from sojourn_server.engine.webhooks.notifier import Notifier
from sojourn_server.engine.workers.roster import Roster
from sojourn_server.memory import Budget
from sojourn_server.providers import Bindings
from sojourn_server.reloader import Followers, Reloader
from sojourn_server.store import Store
from sojourn_server.telemetry import observing
from sojourn_server.telemetry.workers import watch_workers
from sojourn_server.transports import tls
from sojourn_server.transports.addresses import check_addresses
from sojourn_server.transports.grpc import dispatch
from sojourn_server.transports.grpc.health import Health
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.transports.grpc.listener import Listener
from sojourn_server.transports.peers import Peers
from sojourn_server.transports.routes import routes
from sojourn_server.turnstile import Turnstile

log = logging.getLogger(__name__)


class Started(NamedTuple):
    address: str
    http_address: str | None
    metrics_address: str | None
    providers: Bindings
    generations: Generations
    reloader: Reloader
    fast_forward: FastForward


async def start(
    config: Config,
    origin: Origin,
    stamps: Stamps,
    stack: contextlib.AsyncExitStack,
    *,
    make_runners: Callable[..., Runners] = runners,
) -> Started:
    """Closing the stack stops the parts again, from the last to the first.

    By its end, `stamps` must have the files that were read. A replay brings its own
    `make_runners`, with which no tool can run.
    """
    store = await Store.open(config)
    stack.push_async_callback(store.close)
    changed_providers: asyncio.Queue[str] = asyncio.Queue()
    changed = changed_providers.put_nowait
    with faults.all_named():
        generations = Generations(first := Generation(config, changed))
        if not faults.are_found():
            # A hook may set the variables, or write the files, that are read below.
            with faults.apart():
                await stack.enter_async_context(first.code.lifespan())
        stack.push_async_callback(generations.close)
        bindings = Bindings(config, first.models, changed, first)
        stack.push_async_callback(bindings.close)
        check_addresses(config)
        callers, credentials = loading.access(config)
        receivers = loading.receivers(config)
        first.load_models()

    telemetry, metrics_address = await stack.enter_async_context(
        observing(generations.config, store)
    )
    quotas, alarm, bell = Quotas(config, store), Alarm(), Bell()
    turnstile = Turnstile(shared=config.has_many_tenants)
    budget = Budget(config)
    gate = Gate(callers, store, quotas, turnstile, budget.responses)
    peers = Peers(store.leases)
    certificates = tls.Certificates(credentials, peers.use) if credentials else None
    stack.push_async_callback(peers.close)

    facts = FactFinder(store, generations, bindings, quotas, budget.requests)
    # The roster watches the host's sessions and also writes to them, so it names the host late.
    watch = functools.partial(watch_workers, store)
    roster = Roster(generations, store, lambda m: host.exchange(m), changed, watch)
    spending = Spending(store, quotas.admit)
    observers = Observers(
        [quotas, spending, alarm, bell, *([roster] if config.workers else []), *telemetry]
    )
    notifier = Notifier(store.notifications)
    if receivers:
        observers.add(notifier)
    effects = make_runners(store, bindings)
    inquest = Inquest(config, store)
    await inquest.open(stack)
    host: Host = Host(
        generations.config,
        store,
        facts,
        effects,
        observers,
        spending.admit,
        peers.send,
        inquest,
        budget.work,
        turnstile,
    )
    waker = Waker(host.session, config.max_waking_sessions)
    scheduler = Scheduler(store.directory, waker, alarm, host.deliver)
    upkeep = Upkeep(config, store, waker, scheduler, host.eraser, changed_providers, host.at_work)

    def follow_limits(config: Config) -> None:
        quotas.follow(config)
        budget.follow(config)
        store.meter.quota, turnstile.shared = config.storage_quota, config.has_many_tenants
        store.user_bytes.quota = config.user_storage_quota
        waker.at_once = config.max_waking_sessions
        host.follow_limits()
        if config.workers:
            observers.add(roster)
        store.notifications.webhooks = config.webhooks
        if config.webhooks:
            observers.add(notifier)

    def node_left() -> None:
        upkeep.sessions_freed()
        notifier.look_again()

    followers = Followers(
        generations,
        gate,
        bindings,
        roster,
        certificates,
        follow_limits,
        changed,
        store.leases,
        notifier,
    )
    reloader = Reloader(origin, stamps, followers)

    api = service.handlers(
        reads := Reads(host, store, budget, generations),
        Conversations(host, store, quotas, budget),
        Erasures(Purger(store, host.eraser, host.deliver), host.redactor),
        Inspection(generations, store, facts, budget.work),
        PastRequests(generations, store, facts, budget.work),
        Operations(scheduler, store.memories),
        Reloads(reloader.reload, peers.reload, store.leases),
        Search(store),
        TenantSearch(store, reads),
        SessionLists(host, store.listings, reads),
        TenantFeed(host, store, reads, bell, budget.responses),
        transfers := Transfers(host, store, reads),
        Exports(generations.config, host, store, budget),
        Imports(host, store, transfers, budget),
        Creation(host, store, reads, transfers, generations.policy),
        Usage(store.ledger.totals),
        Work(roster, budget.requests),
        Workflows(generations.config, host, store, bindings),
    )
    health = Health(store, intake := Intake(budget), lambda: generations.config().max_streams)
    gated = routes(EndUsers(store).around(api), gate, peers, budget)
    services = (
        dispatch.session_service(gated, intake),
        dispatch.node_service(host.receive, reloader.reload, peers, intake, budget),
        health.service(),
    )
    for_grpc = certificates.for_grpc if certificates else None
    listener = Listener(config, services, gate, intake, for_grpc)
    reloader.address = listener.advertised
    stack.push_async_callback(listener.stop)
    http = None
    if config.http:
        from sojourn_server.transports.http.port import Port

        http = Port(generations.config, gated, budget, health.is_ready)
        stack.push_async_callback(http.stop)

    await bindings.start()
    await first.open()
    for caution in cautions.unknown_shown_tools(generations.policy()):
        log.warning("%s", caution)
    await roster.read_offers(first)
    await store.leases.run(revisions(config))
    await store.leases.join(listener.advertised, host.drop_all, node_left)
    stack.push_async_callback(notifier.close)
    notifier.follow(receivers)
    stack.push_async_callback(host.drain)
    stack.callback(roster.close)
    roster.follow(first)
    jobs = [health.watch_store, *await upkeep.jobs()]
    if config.send_webhooks:
        jobs.append(notifier.keep_order)
    await stack.enter_async_context(background.running(*jobs))
    upkeep_of_memory: list[background.Job] = [lambda: heap.keep_trimming(lambda: budget.freed)]
    if sys.platform == "linux":
        upkeep_of_memory.append(functools.partial(intake.keep_watch, listener.port))
    await stack.enter_async_context(background.running(*upkeep_of_memory))
    stack.push_async_callback(reloader.close)
    await health.report_accepting(True)
    http_address = await http.start(certificates) if http else None
    await listener.start()
    if config.announce:
        await store.announce(listener.address)
    stack.push_async_callback(health.report_accepting, False)
    forward = FastForward(
        store, host, scheduler if config.scheduler else None, upkeep, roster.pools
    )
    return Started(
        listener.address, http_address, metrics_address, bindings, generations, reloader, forward
    )
