"""What a tenant has spent on one node is spent on all."""

import pytest

from sojourn_server.testing import Reply
from tests.access.support import why
from tests.ledger.support import total

PRICES = "prices.scripted = { input = 1000000, output = 0 }"


@pytest.mark.parametrize(
    ("quota", "reason"), [("tokens_per_period", "TOKEN_QUOTA"), ("cost_per_period", "COST_QUOTA")]
)
async def test_a_quota_that_one_node_used_up_binds_the_other(nodes, model, quota, reason):
    a, b = await nodes(f"{PRICES}\ntenant_defaults.{quota} = 1000")
    model.add(*[Reply("Ok.", usage=(600, 0))] * 2)
    await b.client.run("one", "on-b")
    await a.client.run("two", "on-a")
    assert await why(b.client.run("three", "on-b")) == reason
    assert (await total(b.client)).cost == 1200
