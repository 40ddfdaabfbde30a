"""Carries an order to a child, or a report to a parent."""

import asyncio

from sojourn import v1 as pb
from sojourn_server.config import Config, tenancy
from sojourn_server.core.delegation.exchange import Deliver
from sojourn_server.effects.scene import Scene
from sojourn_server.errors import Code, Fault
from sojourn_server.providers import Bindings
from sojourn_server.providers.pinning import pins_for
from sojourn_server.store import Store

_LONGEST_PAUSE = 2.0


async def deliver(store: Store, bindings: Bindings, effect: Deliver, scene: Scene) -> pb.Ack:
    if effect.request.order.assignment.HasField("workflow"):
        config = tenancy.for_tenant(scene.generation.config, effect.request.tenant)
        await _add_pins(store, bindings, config, effect.request)
    pause = 0.05
    while True:
        try:
            return await scene.deliver(effect.request)
        except Fault as refusal:
            if effect.is_final(refusal):
                raise
        await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))


async def _add_pins(
    store: Store, bindings: Bindings, config: Config, request: pb.DeliverRequest
) -> None:
    """An instance that exists has its pins, and a repeat must not fail for a provider's absence."""
    task = request.order.assignment
    if task.pins or any(await store.directory.find(request.tenant, request.session_id)):
        return
    # These are ABORTED, since a parent takes NOT_FOUND or FAILED_PRECONDITION for a deleted child.
    if task.workflow.name not in config.workflows:
        message = f"the workflow {task.workflow.name!r} is not in the server's config"
        raise Fault(Code.ABORTED, "WORKFLOW_NOT_FOUND", message)
    try:
        task.pins.extend(await pins_for(bindings, config, task.workflow))
    except Fault as fault:
        raise Fault(Code.ABORTED, fault.failure.reason, fault.failure.message) from None
