"""Keys that come from a function."""

import asyncio
import copy
import itertools
import logging
import re
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from sojourn_server.hooks import Context
from sojourn_server.models import ModelError
from sojourn_server.testing import Reply
from tests.harness import Client, ServerProcess, command, until
from tests.loops.support import start_loop
from tests.models.support import Recorder, chunk, prompt, sse
from tests.workflows.support import Instance, one_step


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr("sojourn_server.tools.credentials.time", lambda: clock.now)
    return clock


def keys_sent(model):
    return [request.headers["authorization"].removeprefix("Bearer ") for request in model.requests]


def ask(models, tenant="acme", agent="default", session="s", **metadata):
    context = Context(session, tenant, agent, 1, metadata)
    return models.complete(prompt(context=context), Recorder())


def numbered(expiry=lambda: None):
    numbers = itertools.count()
    return lambda: (f"secret-{next(numbers)}", expiry())


@pytest.mark.parametrize(
    ("expiry", "kept"),
    [
        (lambda now: None, 240),
        (lambda now: timedelta(hours=1), 3540),
        (lambda now: timedelta(seconds=20), 10),
        (lambda now: now + 600, 540),
        (lambda now: datetime.fromtimestamp(now + 600, UTC), 540),
    ],
)
async def test_a_key_is_kept_until_shortly_before_its_expiry(model, connect, clock, expiry, kept):
    models = connect(api_key=numbered(lambda: expiry(clock.now)))
    for step in (0, kept - 1, 2):
        clock.now += step
        await ask(models)
    assert keys_sent(model) == ["secret-0", "secret-0", "secret-1"]


async def test_callers_share_one_renewal_which_outlives_the_first(model, connect):
    calls, answer = [], asyncio.Event()

    async def key():
        calls.append(1)
        await answer.wait()
        return "secret"

    models = connect(api_key=key)
    first, *others = [asyncio.create_task(ask(models)) for _ in range(20)]
    await until(lambda: calls)
    first.cancel()
    answer.set()
    await asyncio.gather(*others)
    assert calls == [1] and keys_sent(model) == ["secret"] * 19


async def test_a_key_serves_only_callers_whom_the_function_cannot_tell_apart(model, connect):
    seen = []

    def key(context: Context):
        seen.append(context.tenant)
        return f"{context.tenant}/{context.agent}/{context.metadata.get('user')}"

    models = connect(api_key=key)
    callers = [{}, {"session": "t"}, {"tenant": "b"}, {"agent": "b"}, {"user": "b"}]
    await asyncio.gather(*(ask(models, **caller) for caller in callers))
    expected = ["acme/b/None", *["acme/default/None"] * 2, "acme/default/b", "b/default/None"]
    assert sorted(keys_sent(model)) == expected and len(seen) == 4


def ask_as(models, owner, **more):
    context = Context(f"s-{owner}", "acme", "default", 1, {"user": owner}, owner=owner, **more)
    return models.complete(prompt(context=context), Recorder())


@pytest.mark.parametrize(
    "owner_in",
    [
        lambda context: context.owner,
        lambda context: replace(context, turn=0).owner,
        lambda context: copy.copy(context).owner,
        lambda context: re.search(r"owner='(\w+)'", repr(context))[1],
        lambda context: context.session_id[2:],
        lambda context: context.metadata["user"],
        lambda context: context.data.pop("user"),
    ],
)
async def test_one_owners_key_never_serves_another(model, connect, owner_in):
    models = connect(api_key=lambda context: f"key-of-{owner_in(context)}")
    owners = ["ann", "bob", "cy"] * 2
    await asyncio.gather(*(ask_as(models, each, data={"user": each}) for each in owners))
    assert sorted(keys_sent(model)) == [f"key-of-{each}" for each in sorted(owners)]
    for each in owners:
        await ask_as(models, each, data={"user": each})
    assert keys_sent(model)[6:] == [f"key-of-{each}" for each in owners]


async def test_a_key_that_depends_only_on_the_tenant_is_asked_for_once(model, connect, clock):
    asked = []
    models = connect(api_key=lambda context: asked.append(context.tenant) or f"key-{len(asked)}")
    await asyncio.gather(*(ask_as(models, f"user{n}") for n in range(20)))
    model.add(LIMITED)
    for owner in ("late", "later"):
        with pytest.raises(ModelError, match="limiting requests"):
            await ask_as(models, owner)
        clock.now += 300
    assert asked == ["acme"] * 2 and keys_sent(model) == ["key-1"] * 21


async def test_one_owners_lack_of_a_key_fails_no_other_and_no_secret_is_told(model, connect):
    models = connect(api_key=lambda context: {"bob": f"key{[*context.secrets]}"}.get(context.owner))
    asks = (ask_as(models, owner, secrets={"token": "abc"}) for owner in ("ann", "bob"))
    ann, _ = await asyncio.gather(*asks, return_exceptions=True)
    assert ann.reason == "MISSING_API_KEY" and keys_sent(model) == ["key[]"]


async def test_the_least_used_key_makes_room(connect, monkeypatch):
    monkeypatch.setattr("sojourn_server.tools.credentials.MAX_KEPT", 2)
    asked = []
    models = connect(api_key=lambda context: asked.append(context.tenant) or "secret")
    for tenant in "abacab":
        await ask(models, tenant)
    assert asked == list("abcb")


async def test_a_refused_key_is_replaced_once_and_never_quoted(model, connect):
    model.add(Reply(status=401), "Hi", Reply(status=401), Reply(status=401, error="Bad secret-2"))
    models = connect(api_key=numbered())
    assert (await ask(models)).text == "Hi"
    with pytest.raises(ModelError, match=r"api_key function.*Bad \[secret\]"):
        await ask(models)
    assert keys_sent(model) == ["secret-0", "secret-1", "secret-1", "secret-2"]


async def test_a_failing_function_is_an_outage_once_its_key_has_expired(connect, clock, caplog):
    caplog.set_level(logging.DEBUG)
    stock = {"secret-a": ("secret-a", timedelta(hours=1))}
    name = next(iter(stock))
    models = connect(api_key=lambda: stock.pop(name), retries=0)
    await ask(models)
    clock.now += 3590
    await ask(models)
    clock.now += 20
    with pytest.raises(ModelError, match="raised KeyError") as raised:
        await ask(models)
    assert raised.value.reason == "CREDENTIALS_UNAVAILABLE"
    assert "test_keys.py" in caplog.text and name not in caplog.text + raised.value.message


async def test_a_failure_is_logged_at_the_users_line_with_its_tenant(connect, caplog, tmp_path):
    def key(context):
        return (tmp_path / context.tenant).read_text()

    with pytest.raises(ModelError):
        await ask(connect(api_key=key, retries=0))
    assert f"{__file__}:{key.__code__.co_firstlineno + 1} for the tenant 'acme'" in caplog.text


@pytest.mark.parametrize(
    "answer", [None, "", 5, "secret\nx: y", ("secret", 3600), ("secret", datetime(2100, 1, 1))]
)
async def test_an_unusable_answer_is_no_outage(model, connect, answer):
    with pytest.raises(ModelError) as raised:
        await ask(connect(api_key=lambda: answer))
    assert raised.value.reason == "MISSING_API_KEY"
    assert "secret" not in raised.value.message and not model.requests


async def test_replies_summaries_planners_and_judges_use_the_tenants_key(serve, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "the-token-of-acme")
    plan = '{"stop": true, "delay_seconds": null, "reason": "done"}'
    client, model = await serve(
        ["Hi.", "Notes.", "Worked.", plan, "Cat.", '{"feedback": "", "passed": true}'],
        providers={"scripted": {"api_key": lambda context: f"key-of-{context.tenant}"}},
        tokens={
            "t": {"token_env": "TEST_TOKEN", "tenant": "acme", "scopes": ["chat", "configure"]}
        },
        checks={"c": {"judge": "scripted:judge", "criteria": "It rhymes."}},
        workflows=one_step(checks=["c"]),
    )
    client.metadata = [("authorization", "Bearer the-token-of-acme")]
    await client.run("Hello.")
    await client.submit(command(reset={"summarize": True}))
    await until(client.events, lambda events: events[-1].HasField("context_reset"))
    await client.submit(start_loop(model_planner={}))
    await model.request(3)
    assert await (await Instance.open(client)).output() == "Cat."
    assert keys_sent(model) == ["key-of-acme"] * 6


async def test_a_function_beside_the_config_leaves_no_key_on_disk(model, tmp_path):
    model.add("Hi", Reply(status=403, error="Not with secret-default"))
    (tmp_path / "vault.py").write_text("def key(context): return 'secret-' + context.tenant")
    config = f"""
        providers.openai = {{base_url = "{model.url}", api_key = "vault:key"}}
        agents.default.model = "openai:m"
    """
    with ServerProcess(tmp_path, config) as server:
        async with Client(server.address) as client:
            assert (await client.run("Hello.")).turn.result.text == "Hi"
            assert "Not with [secret]" in (await client.run("More.")).turn.result.failure.message
        assert "OPENAI_API_KEY" not in server.log
    files = [file for file in tmp_path.iterdir() if file.is_file()]
    assert not [file for file in files if b"secret-default" in file.read_bytes()]


async def test_one_tenants_rate_limit_holds_back_no_other(model, connect):
    model.add(Reply(status=429, headers={"retry-after": "3600"}), "Hello", "Hello")
    models = connect(api_key=lambda context: f"key-of-{context.tenant}")
    for _ in range(2):
        with pytest.raises(ModelError, match="limiting requests"):
            await ask(models, "acme")
        assert (await ask(models, "other")).text == "Hello"
    assert keys_sent(model) == ["key-of-acme", "key-of-other", "key-of-other"]


LIMITED = Reply(status=429, headers={"retry-after": "3600"})


async def limited(models, **caller):
    with pytest.raises(ModelError, match="limiting requests"):
        await ask(models, **caller)


async def test_a_rate_limit_holds_back_the_users_of_its_key_and_no_others(model, connect, caplog):
    model.add(LIMITED, "Hello")
    keys = {"ann": "secret-team", "bob": "secret-team", "cy": "secret-own"}
    models = connect(api_key=lambda context: keys[context.metadata["user"]])
    await limited(models, user="ann")
    await limited(models, user="bob")
    assert (await ask(models, user="cy")).text == "Hello"
    await limited(models, user="ann")
    assert keys_sent(model) == ["secret-team", "secret-own"]
    assert "is down for a key of the tenant 'acme'" in caplog.text and "secret" not in caplog.text


async def test_a_dead_key_sends_no_other_user_to_the_fallback(model, connect):
    model.add(Reply(status=402), "Spare", "Hello")
    models = connect(api_key=lambda context: f"key-of-{context.metadata['user']}")
    callers = (Context("s", "acme", "default", 1, {"user": user}) for user in ("ann", "bob"))
    prompts = [prompt(context=caller, fallback_models=["q:m"]) for caller in callers]
    assert [(await models.complete(each, Recorder())).model for each in prompts] == ["q:m", "p:m"]


async def test_a_renewed_token_keeps_what_is_known(model, connect, clock):
    model.add(LIMITED)
    numbers = itertools.count()
    models = connect(api_key=lambda context: f"token-{next(numbers)}")
    for _ in range(3):
        await limited(models)
        clock.now += 300
    assert keys_sent(model) == ["token-0"] and next(numbers) == 3


async def test_a_user_who_leaves_a_shared_key_no_longer_holds_it_back(model, connect, clock):
    model.add("Hi", LIMITED, "Hello")
    keys = {"ann": "team", "bob": "team"}
    models = connect(api_key=lambda context: keys[context.metadata["user"]])
    await ask(models, user="ann")
    keys["ann"], clock.now = "own", clock.now + 300
    await limited(models, user="ann")
    assert (await ask(models, user="bob")).text == "Hello"


async def test_the_account_used_least_lately_is_forgotten(model, connect, monkeypatch):
    monkeypatch.setattr("sojourn_server.models.remote.MAX_ACCOUNTS", 2)
    model.add(LIMITED)
    models = connect(api_key=lambda context: f"key-of-{context.metadata['user']}")
    await limited(models, user="a")
    for user in "bca":
        await ask(models, user=user)
    assert keys_sent(model) == [f"key-of-{user}" for user in "abca"]


async def test_a_key_that_a_response_repeats_is_kept_nowhere(model, connect):
    key = "sk-0123456789abcdef"
    models, headers = connect(api_key=lambda: key, retries=0), {"x-request-id": f"req {key}"}
    model.add(Reply(raw=sse(chunk(f"blocked for {key}"), "[DONE]"), headers=headers))
    reply = await models.complete(prompt(), Recorder())
    assert reply.refusal == "blocked for [secret]" and key not in str(reply)
    for fault in ({"raw": sse(chunk(f"error in {key}"), "[DONE]")}, {"status": 503}):
        model.add(Reply(**fault, headers=headers))
        with pytest.raises(ModelError) as caught:
            await models.complete(prompt(), Recorder())
        assert key not in str(caught.value.failure)
