"""Totals of a ledger that is filled through the store, held against sums made here."""

import asyncio
import base64
import collections
import contextlib
import datetime
import itertools
import random

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.core.facts import Record
from sojourn_server.core.units import timestamp
from sojourn_server.store import SessionRef, Store, ledger
from sojourn_server.store.ledger import MOVE_EVERY
from sojourn_server.store.totals import DAY_MS, KEYS
from sojourn_server.testing import ScriptedServer
from tests.access.support import fault
from tests.harness import Client
from tests.ledger.support import total, totals

FIRST_MS = 20_000 * DAY_MS
SCOPES = {"admin": ["admin"], "operator": ["operate"]}
Seeded = collections.namedtuple("Seeded", [*KEYS, "record"])


def calls(count):
    chance = random.Random(0)
    for number in range(1, count + 1):
        usage = pb.Usage(input_tokens=number, output_tokens=1)
        if (model := chance.choice(["a:priced", "b:unpriced"])) == "a:priced":
            usage.priced_tokens, usage.cost_nanos = number + 1, number
        time_ms = FIRST_MS + chance.randrange(20) * DAY_MS // 4
        agent, purpose = chance.choice(["x", "Y"]), chance.choice(["reply", "probe"])
        day = timestamp(time_ms).ToDatetime().date().isoformat()
        who = chance.choice(["acme", "rival"]), chance.choice(["", "Zoë", *"abcdefgh"])
        record = Record(number, time_ms, agent, model, purpose, usage)
        yield Seeded(*who, day, agent, model, purpose, record)


# Some of them are still among the recent records.
CALLS = list(calls(MOVE_EVERY + 100))


@contextlib.asynccontextmanager
async def opened(path):
    store = await Store.open(load({}, store=str(path)))
    try:
        yield store
    finally:
        await store.close()


async def save(store, calls):
    for part in (calls[: len(calls) // 2], calls[len(calls) // 2 : -90], calls[-90:]):
        refs = [SessionRef(0, call.tenant, f"of-{call.owner}") for call in part]
        saved = (store.ledger.save(r, c.owner, [c.record]) for r, c in zip(refs, part, strict=True))
        await asyncio.gather(*saved)


@pytest.fixture
async def site(tmp_path, monkeypatch):
    """Each record is written twice, as after a commit whose fate was in doubt."""
    async with opened(path := tmp_path / "store.db") as store:
        await save(store, CALLS)
        await save(store, CALLS[:200])
    tokens = {}
    for name, scopes in SCOPES.items():
        monkeypatch.setenv(name.upper(), f"secret-of-the-{name}")
        tenant = "acme" if name == "admin" else "staff"
        tokens[name] = {"token_env": name.upper(), "tenant": tenant, "scopes": scopes}

    @contextlib.asynccontextmanager
    async def serving(name):
        async with (
            ScriptedServer(store=str(path), tokens=tokens) as server,
            Client(server.address, f"secret-of-the-{name}") as client,
        ):
            client.address = server.address
            yield client

    return serving


def expected(calls, by):
    sums = collections.defaultdict(lambda: [0, 0, 0])
    for call in calls:
        keys, usage = tuple(getattr(call, key) for key in by), call.record.usage
        row = sums[keys[0] if len(by) == 1 else keys]
        row[:] = row[0] + 1, row[1] + usage.input_tokens, row[2] + usage.cost_nanos
    return sums


async def found(client, by, **fields):
    rows = (await totals(client, *by, **fields)).items()
    return {
        keys: [r.calls, r.usage.input_tokens, r.usage.cost_nanos] for keys, r in rows if r.calls
    }


@pytest.mark.parametrize("days", [(0, 5), (1, 3), (0.25, 3.5), (1.25, 1.75), (0.5, 1.25), (2, 2)])
async def test_every_grouping_adds_up_over_any_range_and_pages(site, days):
    start_ms, end_ms = (FIRST_MS + round(each * DAY_MS) for each in days)
    span = {"start_time": timestamp(start_ms), "end_time": timestamp(end_ms)}
    within = [call for call in CALLS if start_ms <= call.record.time_ms < end_ms]
    async with site("operator") as client:
        for by in (by for size in range(3) for by in itertools.combinations(KEYS, size)):
            by = ("tenant", *by) if "owner" in by and "tenant" not in by else by
            size = 1 if len(by) == 1 else 7
            assert await found(client, by, page_size=size, **span) == expected(within, by), by
        assert await found(client, KEYS, page_size=50, **span) == expected(within, KEYS)
        for key, value in [("tenant", "acme"), ("owner", ""), ("owner", "Zoë"), ("agent", "Y")]:
            picked = [call for call in within if getattr(call, key) == value]
            by = "tenant", "owner", "model"
            assert await found(client, by, page_size=3, **span, **{key: value}) == expected(
                picked, by
            )


async def test_an_admin_sees_one_tenant(site):
    own = [call for call in CALLS if call.tenant == "acme"]
    async with site("admin") as client:
        for by in [(), ("tenant",), ("owner",)]:
            assert await found(client, by, page_size=2) == expected(own, by)
        assert (await total(client, tenant="acme")).calls == len(own)
        assert "operate" in (await fault(client.ListUsage(tenant="rival"))).message


async def test_bad_requests_name_their_fault(site):
    def token(text):
        return base64.urlsafe_b64encode(text.encode()).decode()

    bad = [
        ("by", {"by": ["colour"]}),
        ("owner", {"owner": "a\0"}),
        ("end_time", {"start_time": {"seconds": 2}, "end_time": {"seconds": 1}}),
        *(
            ("page_token", {"by": [key], "page_token": each})
            for key in ("day", "agent")
            for each in ("é", "x", token("[]"), token('["\\u0000"]'), token(f"[{10**30}]"))
        ),
    ]
    async with site("admin") as client:
        for field, fields in bad:
            assert (await fault(client.ListUsage(**fields))).message.startswith(field)


async def test_the_sdk_takes_dates_and_times_and_turns_the_pages(site):
    second = datetime.date(2024, 10, 5)
    noon = datetime.datetime(2024, 10, 5, 14, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
    async with (
        site("operator") as served,
        sojourn.AsyncClient(served.address, token="secret-of-the-operator") as client,
    ):
        (day,) = [row async for row in client.usage("day", since=second, until=second)]
        (morning,) = [row async for row in client.usage(since=second, until=noon)]
    that_day = [call.record.time_ms % DAY_MS for call in CALLS if call.day == "2024-10-05"]
    assert (day.day, day.calls) == ("2024-10-05", len(that_day))
    assert morning.calls == sum(time_ms < DAY_MS / 2 for time_ms in that_day)


async def test_a_forgotten_owner_leaves_no_name_and_the_same_totals(site, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_SLICE_ROWS", 5)
    async with opened(tmp_path / "store.db") as store:
        for _ in range(2):
            await store.ledger.forget_owner("acme", "Zoë")
        sql = "SELECT DISTINCT tenant FROM ledger_owner_days WHERE owner = ?"
        assert await store.database.fetch(sql, "Zoë") == [("rival",)]
        for table in ("ledger", "ledger_recent"):
            sql = f"SELECT DISTINCT tenant FROM {table} WHERE owner = ? OR session = ?"
            assert await store.database.fetch(sql, "Zoë", "of-Zoë") == [("rival",)]
    left = [c._replace(owner="") if c[:2] == ("acme", "Zoë") else c for c in CALLS]
    async with site("operator") as client:
        assert await found(client, KEYS) == expected(left, KEYS)
        assert await found(client, ("tenant",)) == expected(CALLS, ("tenant",))
