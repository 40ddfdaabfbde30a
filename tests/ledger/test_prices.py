import subprocess
import sys
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from sojourn import v1 as pb
from sojourn_server.cli.words import money
from sojourn_server.config import load
from sojourn_server.config.prices import Price, Tier
from sojourn_server.core.costs import add_cost, dollars
from sojourn_server.errors import StartupError
from sojourn_server.models.prices import listed_price
from sojourn_server.testing import Reply
from tests.ledger.support import PRICES, agreed, total, totals

OPENAI = {"scripted": {"vendor": "openai"}}
GPT = {"default": {"model": "scripted:gpt-4o"}}


def cost(price, long_cache=False, **counts):
    add_cost(usage := pb.Usage(**counts), price, long_cache=long_cache)
    return dollars(usage)


def test_each_kind_of_token_has_its_rate_and_a_tier_covers_the_whole_call():
    tier = Tier(input=20, output=40, above=1_000_000)
    price = Price(2, 10, cached_input=1, cache_write=4, cache_write_1h=8, tiers=(tier,))
    counts = {"cached_input_tokens": 500_000, "cache_write_tokens": 250_000}
    assert cost(price, input_tokens=10**6, output_tokens=10**6, **counts) == 12
    assert cost(price, long_cache=True, input_tokens=10**6, **counts) == 3
    assert cost(price, input_tokens=2 * 10**6, output_tokens=10**6, **counts) == 80
    assert cost(price, input_tokens=10**6, cached_input_tokens=10**9) == 1


@pytest.mark.parametrize("size", [3000, 200_000, 200_001, 900_000])
def test_listed_prices_give_what_the_catalogues_own_arithmetic_does(size):
    theirs = genai_prices.Usage(
        input_tokens=size, cache_read_tokens=1000, cache_write_tokens=500, output_tokens=700
    )
    ours = {"cached_input_tokens": 1000, "cache_write_tokens": 500, "output_tokens": 700}
    compared = 0
    for seller in get_snapshot().providers:
        for entry in seller.models:
            if price := listed_price(entry):
                expected = entry.get_prices(datetime.now(UTC)).calc_price(theirs)["total_price"]
                found = cost(price, input_tokens=size, **ours)
                assert found == pytest.approx(float(expected), abs=1e-9), entry.id
                compared += 1
    assert compared > 1000


@pytest.mark.parametrize(("prices", "expected"), [({}, 0.00125), (PRICES, 1.1)])
async def test_the_catalogue_prices_a_vendors_model_unless_the_config_does(serve, prices, expected):
    script = [Reply("Hi.", usage=(100, 100))]
    client, _ = await serve(script, providers=OPENAI, agents=GPT, prices=prices)
    await client.run("hi")
    assert (await total(client)).cost == expected


async def test_a_total_with_an_unknown_price_has_no_cost(serve):
    client, _ = await serve(lambda _: Reply("Hi.", usage=(100, 100)), providers=OPENAI, agents=GPT)
    await client.run("hi")
    done = await client.run("hi", options={"profile": {"model": "scripted:unheard-of"}})
    rows, whole = await totals(client, "model"), await total(client)
    assert [row.HasField("cost") for row in (*rows.values(), whole)] == [True, False, False]
    assert (whole.calls, whole.unpriced_calls, whole.usage.cost_nanos) == (2, 1, 1_250_000)
    assert done.session.usage.priced_tokens == 200


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"providers": {"scripted": {"vendor": "openai", "context_window": 9999}}, "prices": PRICES},
    ],
    ids=["a server of one's own", "a price in the config"],
)
def test_the_catalogue_is_not_loaded_unless_it_is_needed(settings):
    program = f"""if True:
        import sys, sojourn
        from sojourn_server.testing import ScriptedServer
        with ScriptedServer(**{settings}) as server, sojourn.Client(server.address) as client:
            client.session().call("hi")
            print(sum(total.calls for total in client.usage()), "genai_prices" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"


@pytest.mark.parametrize(
    ("prices", "complaint"),
    [
        ({"nobody:x": {"input": 1, "output": 1}}, "name a provider"),
        ({"openai:x": {"input": 1}}, "output"),
        ({"openai:x": {"input": -1, "output": 1}}, "input"),
        ({"openai:x": {"input": float("nan"), "output": 1}}, "input"),
        (
            {
                "openai": {
                    "input": 1,
                    "output": 1,
                    "tiers": [{"input": 1, "output": 1, "above": 5}] * 2,
                }
            },
            "rising order",
        ),
    ],
)
def test_a_bad_price_is_named(prices, complaint):
    with pytest.raises(StartupError, match=complaint):
        load({}, prices=prices)


SEARCHED = Reply("Found.", cites="https://example.com/", usage=(100, 100))


@pytest.mark.parametrize("api", ["anthropic", "openai-responses", "openai-chat"])
@pytest.mark.parametrize("fees", [{}, {"web_search": 0.25}], ids=["unknown", "stated"])
async def test_a_hosted_tools_fee_is_in_the_cost_or_the_cost_is_unknown(serve, api, fees):
    options = {"web_search_options": {}} if api == "openai-chat" else {}
    client, _ = await serve(
        [SEARCHED],
        api=api,
        prices={"scripted": PRICES["scripted"] | {"hosted_tools": fees}},
        agents={"default": {"extra_body": options}},
    )
    await client.run("hi")
    row = await agreed(client)
    assert (row.HasField("cost"), row.unpriced_calls) == (bool(fees), not fees)
    assert dollars(row.usage) == (1.35 if fees else 1.1)
    assert money(row.usage) == ("$1.3500" if fees else "at least $1.1000")


async def test_the_catalogue_prices_a_web_search(serve):
    client, _ = await serve([SEARCHED], api="openai-responses", providers=OPENAI, agents=GPT)
    await client.run("hi")
    assert (await total(client)).cost == 0.01125
