"""Workers are given secrets, and nothing that they send back quotes one."""

import functools
import urllib.parse

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import ScriptedModel, ScriptedServer
from tests.acting.keyholders import MARKER, WORDS, mark, spelled
from tests.acting.support import ended, outcomes
from tests.harness import Client, ServerProcess, command, model_config, send
from tests.workers.support import RawWorker, paying, with_workers, working

BOTH = {"token": MARKER, "other": "another-one"}


def paying_with(secrets):
    (sent := send("Pay 5")).secrets.update(secrets)
    return sent


@pytest.mark.parametrize(
    ("settings", "names"),
    [({}, ["token", "other"]), ({"secrets": ["token"]}, ["token"]), ({"secrets": []}, [])],
)
async def test_a_worker_gets_what_its_section_lists(shop, settings, names):
    def pay(amount: int, context) -> str:
        return mark(**context.secrets)

    client = await shop(**settings)
    async with working(client.address, pay):
        done = await client.run("Pay 5", secrets=BOTH)
    assert done.turn.result.text == mark(**{name: BOTH[name] for name in names})


async def test_the_server_hides_them_for_a_worker_that_does_not(shop):
    client = await shop()
    worker, stream = await RawWorker.connect(client), await client.attach("s")
    await client.submit(paying_with(BOTH))
    call = await worker.next("call")
    await client.submit(command(steer={"input": {"text": "Hi"}}, secrets={"token": "a-newer-one"}))
    await worker.send(progress={"ticket": call.ticket, "progress": {"message": f"At {MARKER}"}})
    (told,) = await stream.until(lambda: [u for u in stream.updates if u.HasField("progress")])
    assert told.progress.message == "At [secret]"
    await worker.answer(call, spelled(MARKER))
    assert (await stream.next("tool_finished")).result.content.count("[secret]") == 4
    worker.die()


async def test_a_session_keeps_them_while_a_worker_runs_its_call(shop):
    client = await shop(config={"hibernate_after": 0})
    worker = await RawWorker.connect(client)
    await client.CreateSession(session_id="s")
    # An attached client keeps the session in memory until the call is taken.
    stream = await client.attach("s")
    await client.submit(paying_with(BOTH))
    call = await worker.next("call")
    stream.call.cancel()
    await client.CreateSession(session_id="idle")
    await client.until(lambda s: s.hibernated, "idle")
    await worker.answer(call, f"Paid with {MARKER}.")
    assert (await ended(client)).text == "Paid with [secret]."
    await client.until(lambda s: s.hibernated)
    worker.die()


async def test_a_call_that_waited_on_disk_for_a_worker_then_waits_for_its_secret(shop):
    client = await shop(config={"hibernate_after": 0}, secrets=["token"])
    first = await RawWorker.connect(client)
    await first.send(drain={})
    await first.next(None)
    first.die()
    await client.CreateSession(session_id="s")
    await client.submit(paying_with(BOTH))
    await client.until(lambda s: s.hibernated and s.waits)
    worker = await RawWorker.connect(client)
    (wait,) = (await client.until(lambda s: s.status == pb.SESSION_STATUS_WAITING)).waits
    stream = await client.attach("s")
    await stream.submit(command(give_secrets={"wait_id": wait.id}, secrets=BOTH))
    assert (await worker.next("call")).context.secrets == {"token": MARKER}
    worker.die()


@pytest.mark.parametrize("fate", ["sent back", "not sent back", "never received"])
async def test_after_kill_9_no_result_quotes_a_secret_that_the_server_has_lost(tmp_path, fate):
    toml = 'tools = ["shop"]\n[workers.shop]\n'
    with ScriptedModel(paying) as model, ServerProcess(tmp_path, model_config(model) + toml) as s:
        async with Client(s.address) as client:
            worker = await RawWorker.connect(client)
            await client.CreateSession(session_id="s")
            await client.submit(paying_with(BOTH))
            call, key = await worker.next("call"), worker.welcome.resume_key
            s.kill()
            worker.die()
            s.start()
            tickets = [] if fate == "never received" else [call.ticket]
            worker = await RawWorker.connect(client, resume_key=key, tickets=tickets)
            if tickets:
                secrets = call.context.secrets if fate == "sent back" else {}
                await worker.answer(call, f"Paid with {MARKER}.", secrets=secrets)
            text = (await ended(client)).text
            assert await outcomes(client) == ["SUCCEEDED" if tickets else "UNKNOWN"]
            assert (text == "Paid with [secret].") == (fate == "sent back")
            assert ("is withheld" in text) == (fate == "not sent back")
            assert WORDS[0] not in str(await client.events())
            worker.die()


@pytest.mark.parametrize("how", ["json", "url"])
async def test_a_password_that_a_partial_binds_is_hidden_in_its_escaped_forms_too(shop, how):
    def pay(password, amount: int):
        if how == "json":
            return {"used": password}
        raise OSError(f"no such page as /login/{urllib.parse.quote(password, safe='')}")

    client = await shop()
    async with working(client.address, functools.partial(pay, 'open"sesame@1')):
        text = (await client.run("5")).turn.result.text
    assert "[secret]" in text and "sesame" not in text


async def test_a_worker_asks_its_function_again_when_its_token_is_refused(monkeypatch):
    monkeypatch.setenv("WORKER_TOKEN", "the-new-token")
    config = with_workers() | {"tokens": {"w": {"token_env": "WORKER_TOKEN", "scopes": ["work"]}}}
    tokens, tool = ["the-new-token", "the-old-token"], sojourn.Tool(lambda: "paid", name="pay")
    async with ScriptedServer(**config) as server:
        async with working(server.address, tool, token=tokens.pop):
            assert not tokens
        worker = sojourn.Worker("shop", [tool], server.address, token=lambda: "the-old-token")
        with pytest.raises(sojourn.UnauthenticatedError, match="the token function gives"):
            await worker.serve()
