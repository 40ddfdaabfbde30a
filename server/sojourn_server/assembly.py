"""Builds a server's parts, gives each its collaborators, and starts them in order."""

import asyncio
import contextlib
import functools
import logging
import sys
from typing import NamedTuple

from sojourn_server import background, heap
from sojourn_server.access.gate import Gate
from sojourn_server.access.quotas import Quotas
from sojourn_server.api import service
from sojourn_server.api.conversations import Conversations
from sojourn_server.api.creation import Creation
from sojourn_server.api.end_users import EndUsers
from sojourn_server.api.erasure import Erasures
from sojourn_server.api.inspection import Inspection
from sojourn_server.api.listings import SessionLists
from sojourn_server.api.notices import Bell, TenantFeed
from sojourn_server.api.operations import Operations
from sojourn_server.api.past_requests import PastRequests
from sojourn_server.api.reads import Reads
from sojourn_server.api.search import Search
from sojourn_server.api.tenant_search import TenantSearch
from sojourn_server.api.transfer import Transfers
from sojourn_server.api.usage import Usage
from sojourn_server.api.work import Work
from sojourn_server.api.workflows import Workflows
from sojourn_server.config import Config
from sojourn_server.core.policy import Policy
from sojourn_server.effects.code import UserCode
from sojourn_server.effects.runners import runners
from sojourn_server.engine.crashes.inquest import Inquest
from sojourn_server.engine.facts import FactFinder
from sojourn_server.engine.host import Host
from sojourn_server.engine.observers import Observers
from sojourn_server.engine.purge import Purger
from sojourn_server.engine.scheduler import Alarm, Scheduler
from sojourn_server.engine.spending import Spending
from sojourn_server.engine.upkeep import Upkeep
from sojourn_server.engine.waker import Waker
from sojourn_server.engine.workers.roster import Roster
from sojourn_server.memory import Budget
from sojourn_server.models import Models
from sojourn_server.providers import Bindings
from sojourn_server.store import Store
from sojourn_server.telemetry import observing
from sojourn_server.transports.grpc import dispatch, tls
from sojourn_server.transports.grpc.health import Health
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.transports.grpc.listener import Listener
from sojourn_server.transports.grpc.peers import Peers
from sojourn_server.turnstile import Turnstile

log = logging.getLogger(__name__)


class Started(NamedTuple):
    address: str
    metrics_address: str | None
    providers: Bindings


async def start(config: Config, stack: contextlib.AsyncExitStack) -> Started:
    """Closing the stack stops the parts again, from the last to the first."""
    store = await Store.open(config)
    stack.push_async_callback(store.close)
    changed_providers: asyncio.Queue[str] = asyncio.Queue()
    models = Models(config.providers, config.prices)
    stack.push_async_callback(models.close)
    code = UserCode(config, changed_providers.put_nowait, models.windows.known)
    await stack.enter_async_context(code.lifespan())
    stack.push_async_callback(code.toolbox.close)
    bindings = Bindings(config, models, changed_providers.put_nowait)
    stack.push_async_callback(bindings.close)

    telemetry, metrics_address = await stack.enter_async_context(observing(config, store))
    quotas, alarm, bell = Quotas(config, store.meter, store.ledger.totals), Alarm(), Bell()
    turnstile = Turnstile(shared=config.has_many_tenants)
    gate, secure = Gate(config, store, quotas, turnstile), tls.credentials(config)
    peers = Peers(store.leases, secure[1] if secure else None)
    stack.push_async_callback(peers.close)

    budget = Budget(config)
    facts = FactFinder(store, code.policy, bindings, quotas, models.prices, budget.requests)
    # The roster watches the host's sessions and also writes to them, so it names the host late.
    roster = Roster(config, store, code, lambda m: host.exchange(m), changed_providers.put_nowait)
    spending = Spending(store.budgets, quotas.admit)
    observers = Observers(
        [quotas, spending, alarm, bell, *([roster] if config.workers else []), *telemetry]
    )
    effects = runners(store, models, code, bindings)
    inquest = Inquest(config, store)
    await inquest.open(stack)
    host: Host = Host(
        config,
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

    api = service.handlers(
        reads := Reads(host, store, budget),
        Conversations(host, store, quotas, budget),
        Erasures(Purger(store, host.eraser, host.deliver), host.redactor),
        Inspection(config, store, facts, code, models, budget.work),
        PastRequests(store, facts, code, models, budget.work),
        Operations(scheduler, store.memories),
        Search(store),
        TenantSearch(store, reads),
        SessionLists(host, store.listings, reads),
        TenantFeed(host, store, reads, bell, budget.responses),
        transfers := Transfers(config, host, store, reads, budget),
        Creation(host, store, reads, transfers, code.policy),
        Usage(store.ledger.totals),
        Work(config, roster, budget.requests),
        Workflows(config, host, store, bindings),
    )
    health = Health(store, intake := Intake(budget), config.max_streams)
    services = (
        dispatch.session_service(EndUsers(store).around(api), gate, peers, intake, budget),
        dispatch.node_service(host.receive, peers, intake, budget),
        health.service(),
    )
    listener = Listener(config, services, gate, intake, secure[0] if secure else None)
    stack.push_async_callback(listener.stop)

    models.warm({name for agent in config.agents.values() for name in agent.allowed_providers})
    await models.windows.start(config.agents)
    await models.prices.start(config)
    await bindings.start()
    await code.toolbox.start()
    _warn_of_unknown_shown_tools(code.policy())
    await roster.start()
    await store.leases.join(listener.advertised, host.drop_all, upkeep.sessions_freed)
    stack.push_async_callback(host.drain)
    stack.callback(roster.close)
    jobs = health.watch_store, *await upkeep.jobs(), *roster.jobs()
    await stack.enter_async_context(background.running(*jobs))
    upkeep_of_memory: list[background.Job] = [lambda: heap.keep_trimming(lambda: budget.freed)]
    if sys.platform == "linux":
        upkeep_of_memory.append(functools.partial(intake.keep_watch, listener.port))
    await stack.enter_async_context(background.running(*upkeep_of_memory))
    await health.report_accepting(True)
    await listener.start()
    if config.announce:
        await store.announce(listener.address)
    stack.push_async_callback(health.report_accepting, False)
    return Started(listener.address, metrics_address, bindings)


def _warn_of_unknown_shown_tools(policy: Policy) -> None:
    """It is no error, since a client may yet declare a tool of that name."""
    for agent in policy.config.agents:
        for name in policy.unknown_shown_tools(agent):
            log.warning(
                "agents.%s: show_tools names %r, which is none of its tools: "
                "unless a client declares it, nothing is shown for it",
                agent,
                name,
            )
