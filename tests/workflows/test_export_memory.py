"""An instance's state can be large, and an export has to load it."""

import asyncio

import pytest

from sojourn_server.api import export_states
from sojourn_server.memory import MIB, Claim
from tests.history.support import export
from tests.workflows.support import flow


@pytest.mark.parametrize("has_snapshot", [False, True])
async def test_the_state_that_an_export_loads_has_a_claim(lab, monkeypatch, has_snapshot):
    workflows = flow(a={"python": lambda: "x" * 3 * MIB})
    it = await lab(workflows=workflows, hibernate_after=0 if has_snapshot else 3600)
    await (instance := await it.open()).ended()
    if has_snapshot:
        await instance.hibernated()
    claimed, sizes, keys_in_use, set_size = [], {}, export_states.keys_in_use, Claim.set

    def note_size(claim, size):
        set_size(claim, size)
        sizes[asyncio.current_task()] = size

    def while_loaded(*given):
        claimed.append(sizes[asyncio.current_task()])
        return keys_in_use(*given)

    monkeypatch.setattr(Claim, "set", note_size)
    monkeypatch.setattr(export_states, "keys_in_use", while_loaded)
    await export(it.client, "i")
    assert claimed and min(claimed) > 6 * MIB
