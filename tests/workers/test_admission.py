"""The offers and the tokens that the Work stream refuses."""

import asyncio

import pytest

from tests.harness import Client, reason, refusal, until
from tests.workers.support import PAY, RawWorker


@pytest.mark.parametrize(
    ("offer", "cause"),
    [
        ({"name": "nobody"}, "no section of workers named 'nobody'"),
        ({"tools": []}, "offer.tools is empty"),
        ({"tools": [PAY, PAY]}, "has the name of another tool"),
        ({"tools": [{"name": "read_result"}]}, "has the name of another tool"),
        ({"tools": [{"name": "local"}]}, "has the name of another tool"),
        ({"tools": [{"name": "two words"}]}, "needs a name that matches"),
        ({"tools": [{"name": "a", "parameters_json": "{"}]}, "parameters_json"),
        ({"slots": 10_001}, "more than 10000 slots"),
        ({"resume_key": "worker-1"}, "one that a welcome gave"),
    ],
)
async def test_a_bad_offer_is_refused_with_its_cause(shop, offer, cause):
    client = await shop(config={"tools": {"local": {"python": lambda: 1}}})
    assert cause in (await refusal(RawWorker.connect(client, **offer))).details()


async def test_only_the_named_tokens_can_be_workers_where_there_are_several_tenants(
    shop, monkeypatch
):
    tokens = {
        "ours": {"scopes": ["work"], "tenant": "platform"},
        "theirs": {"scopes": ["work", "chat", "admin"], "tenant": "acme"},
        "user": {"tenant": "globex"},
    }
    for name, token in tokens.items():
        monkeypatch.setenv(token.setdefault("token_env", name.upper()), name)
    with pytest.raises(Exception, match="`tokens` must name"):
        await shop(config={"tokens": tokens})
    address = (await shop(config={"tokens": tokens}, tokens=["ours"])).address
    async with (
        Client(address, "ours") as ours,
        Client(address, "theirs") as theirs,
        Client(address, "user") as user,
    ):
        assert reason(await refusal(RawWorker.connect(theirs))) == "TOKEN_RESTRICTED"
        assert reason(await refusal(RawWorker.connect(user))) == "MISSING_SCOPE"
        assert reason(await refusal(ours.session())) == "MISSING_SCOPE"
        worker, turn = await RawWorker.connect(ours), asyncio.ensure_future(user.run("5"))
        call = await worker.next("call")
        assert call.context.tenant == "globex"
        await worker.answer(call)
        await until(turn.done)
