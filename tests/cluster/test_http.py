"""An HTTP call is served whichever node holds its session."""

import pytest

from tests.cluster.support import holders
from tests.web.chat import Page, text_of, user
from tests.web.support import FREE_PORT, Web, http_address, refusal, updates_until


@pytest.mark.parametrize("codec", ["json", "proto"])
async def test_calls_streams_and_refusals_are_forwarded(nodes, store, codec):
    a, b = await nodes(f'http = "{FREE_PORT}"\n')
    await a.client.run("first")
    async with Web(http_address(b), codec=codec) as web:
        async with web.stream("WatchSession", session_id="s") as stream:
            await anext(stream)
            assert (await web.run("second")).turn.result.text == "You said: second"
            await updates_until(stream, "turn_finished")
        empty = web.call("RunTurn", session_id="s", input={})
        assert (await refusal(empty)).code == "invalid_argument"
    assert holders(store) == {"s": a.address}


async def test_a_chat_is_served_by_a_node_that_does_not_hold_it(nodes, store):
    a, b = await nodes(f'http = "{FREE_PORT}"\n')
    await a.client.run("first")
    async with Web(http_address(b)) as web:
        page = Page(web)
        assert text_of(await page.post(user("second"))) == "You said: second"
        assert text_of(await page.post(user("third"), messageId="m1")) == "You said: third"
        assert text_of(await page.post()) == "You said: third"
        assert await page.refusal(user(" ", "m2")) == "EMPTY_INPUT"
    assert holders(store) == {"s": a.address}
