"""Whoever answers too late is told what became of the wait."""

import asyncio
import re

from sojourn import v1 as pb
from tests.acting.support import approve, deny, ended, refunds, with_tools
from tests.acting.test_reviews import asking_for
from tests.harness import command, refusal

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"


async def fate(client, answer):
    details = (await refusal(client.submit(answer))).details()
    return re.sub(TIME, "TIME", details.partition(" is pending: ")[2])


async def test_each_ending_is_told_also_after_many_others(serve):
    refund, paid = refunds()
    config = with_tools(refund, review="always")
    client, _ = await serve(asking_for(*range(12)), hibernate_after=0, **config)
    edited, denied, withdrawn, *others = (await client.run("Go.")).session.waits
    for wait in others:
        await client.submit(deny(wait))
    await client.submit(approve(edited, arguments_json='{"amount": 30}', reviewer="desk-4"))
    await client.submit(deny(denied, comment="A private note.", reviewer="desk-5"))
    await client.submit(command(cancel={}))
    await client.until(lambda session: session.hibernated)
    told = await fate(client, deny(edited))
    assert told == "it was approved with other arguments by 'desk-4' at TIME"
    assert await fate(client, approve(denied)) == "it was denied by 'desk-5' at TIME"
    assert (await fate(client, approve(withdrawn))).startswith("it was withdrawn at TIME")
    # This command needs no reviewer's scope.
    probe = command(answer={"wait_id": edited.id, "text": "Who?"})
    assert await fate(client, probe) == "it was approved at TIME"
    for never in ("wait_1", f"wait_{'9' * 30}", f"absent/{denied.id}", "/", ""):
        assert await fate(client, approve(pb.Wait(id=never))) == "it has ended, or never was"
    assert set(paid) <= {30}


async def test_an_expiry_is_told_before_and_after_it_is_written(serve):
    config = with_tools(refunds()[0], review="always", review_timeout="1ms")
    client, _ = await serve(asking_for(1), scheduler=False, **config)
    await client.run("Go.")
    (wait,) = [e.wait_started.wait for e in await client.events() if e.HasField("wait_started")]
    assert await fate(client, approve(wait)) == "it expired at TIME"
    await client.DeliverDue()
    await ended(client)
    assert await fate(client, approve(wait)) == "it expired at TIME"


async def test_those_who_lose_a_race_are_told_who_won(serve):
    client, _ = await serve(asking_for(1), **with_tools(refunds()[0], review="always"))
    (wait,) = (await client.run("Go.")).session.waits
    answers = [client.submit(approve(wait, reviewer=f"desk-{n}")) for n in range(6)]
    results = await asyncio.gather(*answers, return_exceptions=True)
    (winner,) = [n for n, result in enumerate(results) if isinstance(result, pb.Ack)]
    del results[winner]
    assert all(f"approved by 'desk-{winner}'" in result.details() for result in results)
