"""The steps that carry an order to a child and a report to a parent."""

import asyncio

from sojourn import v1 as pb
from sojourn_server.core.outcomes import Delivered, Outcome
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime.effects.scene import Effect, Scene

_FINAL = (Code.NOT_FOUND, Code.FAILED_PRECONDITION)
_LONGEST_PAUSE = 2.0


def prepare_order(scene: Scene, state: State) -> Effect:
    order = scene.began.order_given.order
    return _delivery(scene, pb.DeliverRequest(session_id=order.child_session_id, order=order))


def prepare_report(scene: Scene, state: State) -> Effect:
    assert state.link is not None
    parent_id, report = state.link.parent.ancestors[-1], scene.began.report_made.report
    return _delivery(scene, pb.DeliverRequest(session_id=parent_id, report=report))


def _delivery(scene: Scene, request: pb.DeliverRequest) -> Effect:
    request.tenant, request.sender = scene.ref.tenant, scene.ref.id

    async def run() -> Outcome:
        pause = 0.05
        while True:
            try:
                await scene.services.deliver(request)
            except Fault as fault:
                if fault.code in _FINAL:
                    raise
                await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            else:
                return Delivered()

    return run
