"""Carries an order to a child, or a report to a parent."""

import asyncio

from sojourn import v1 as pb
from sojourn_server.core.delegation.exchange import Deliver
from sojourn_server.effects.scene import Scene
from sojourn_server.errors import Fault

_LONGEST_PAUSE = 2.0


async def deliver(effect: Deliver, scene: Scene) -> pb.Ack:
    pause = 0.05
    while True:
        try:
            return await scene.deliver(effect.request)
        except Fault as refusal:
            if effect.is_final(refusal):
                raise
        await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
