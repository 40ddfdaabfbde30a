"""The journal as a tape: search and anchors."""

import pytest

from sojourn_server.testing import Call
from tests.harness import command, reason, refusal
from tests.history.support import (
    agent,
    order,
    plain,
    say,
    with_tools,
    words,
)


async def search(client, query, **fields):
    return (await client.SearchSession(session_id="s", query=query, **fields)).hits


async def test_search_reaches_across_compactions_and_resets_and_wakes_nothing(serve):
    def dump(topic: str) -> str:
        """Gives a large result."""
        return f"{words(20_000)} needle at the end"

    script = [Call("dump", {"topic": "needle"}), "a needle", "needle notes", "none here"]
    client, _ = await serve(script, hibernate_after=0, **with_tools(dump))
    await say(client, "find the Needle")
    await order(client, compact={})
    await order(client, reset={})
    await say(client, "nothing")
    await client.until(lambda session: session.hibernated)

    hits = await search(client, "NEEDLE")
    assert [hit.role for hit in hits] == ["summary", "assistant", "tool", "assistant", "user"]
    assert all("needle" in hit.snippet.lower() and len(hit.snippet) < 300 for hit in hits)
    assert (await client.session()).hibernated

    page = await client.SearchSession(session_id="s", query="needle", page_size=3)
    assert [*page.hits, *await search(client, "needle", page_token=page.next_page_token)] == hits


async def test_queries_are_plain_words_in_any_script(serve):
    client, _ = await serve(plain)
    found_by = {
        "100% of a_b, OR NEAR(x) *": ["100%", "a_b", "OR", "NEAR(x)", "*", "*  100%"],
        "'; DROP TABLE events; -- \\d+ \0": ["';", "--", "\\d+", '"drop table', "\0"],
        "明日は東京に行きます": ["東京", "京"],
        "ПРИВЕТ Straße 🎉": ["привет", "STRASSE", "🎉"],
        "red apple": ['"red apple"', "\u201cred apple\u201d"],
        "apple is red": ['"is red" apple'],
        "wrapped\r\n  line": ['"wrapped line"'],
        "cafe\u0301 naïve": ["café", "nai\u0308ve"],
    }
    for text in found_by:
        await say(client, text)
    wrong = {}
    for text, queries in found_by.items():
        for query in queries:
            if (snippets := [hit.snippet for hit in await search(client, query)]) != [text]:
                wrong[query] = snippets
    assert wrong == {}


async def test_a_snippet_holds_the_match_whatever_surrounds_it(serve):
    client, _ = await serve(plain)
    await say(client, f"{'ß' * 500} needle {'ß' * 500}")
    assert "needle" in (await search(client, "needle"))[0].snippet


async def test_a_calls_arguments_are_found_however_the_model_escaped_them(serve):
    client, _ = await serve([Call("weather", '{"city": "Z\\u00fcrich"}'), "ok"])
    await say(client, "hello")
    assert [hit.role for hit in await search(client, "zürich")] == ["assistant"]


@pytest.mark.parametrize("query", ["", ' "" ', "x" * 1001])
async def test_an_empty_or_overlong_query_is_refused(serve, query):
    client, _ = await serve(plain)
    await say(client, "hello")
    assert reason(await refusal(search(client, query))) == "INVALID_ARGUMENT"


async def test_a_summary_that_no_output_guard_has_seen_cannot_be_searched(serve):
    client, _ = await serve(["ok", "secret notes"], **agent(output_guards=[lambda text: None]))
    await say(client, "hello")
    assert (await order(client, compact={})).context_compacted.sealed
    assert await search(client, "secret") == []


async def test_anchors_and_labelled_resets_are_listed_in_order_and_the_latest_name_wins(serve):
    client, _ = await serve(plain)
    await say(client, "hello")
    marks = [{"anchor": {"label": "a"}}, {"reset": {"label": "章 2"}}, {"anchor": {"label": "a"}}]
    seqs = [(await client.submit(command(**mark))).seq for mark in marks]
    await order(client, reset={})

    page = await client.ListAnchors(session_id="s", page_size=2)
    rest = await client.ListAnchors(session_id="s", page_token=page.next_page_token)
    listed = [(anchor.label, anchor.seq) for anchor in (*page.anchors, *rest.anchors)]
    assert listed == list(zip(["a", "章 2", "a"], seqs, strict=True))
    fork = (await client.ForkSession(session_id="s", anchor="a")).session
    assert fork.forked_from.seq == seqs[-1]
    for unknown in ("b", ""):
        error = await refusal(client.ForkSession(session_id="s", anchor=unknown))
        assert reason(error) == "ANCHOR_NOT_FOUND"


async def test_a_background_calls_outcome_is_found_once_and_not_as_the_users_words(serve):
    def dig() -> str:
        """Digs."""
        return "a needle"

    tools = {"dig": {"python": dig, "background": True}}
    script = [Call("dig", {}), "Digging.", "Done."]
    client, _ = await serve(script, tools=tools, agents={"default": {"tools": ["dig"]}})
    await client.run("Dig.")
    await client.until(lambda session: session.last_result.text == "Done.")
    assert [hit.role for hit in await search(client, "needle")] == ["tool"]
