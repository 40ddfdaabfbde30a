"""A summary is whole or is not kept, and it never stands in for the work at hand."""

import pytest

from sojourn_server.testing import Call, Reply
from tests.harness import command
from tests.history.support import (
    APIS,
    agent,
    asks_for_summary,
    bodies,
    export,
    import_,
    order,
    say,
    seen,
    summaries,
    with_tools,
    words,
)


async def compacted(serve, summarise, **settings):
    client, model = await serve(
        lambda request: summarise(request) if asks_for_summary(request) else "ok",
        **agent(**settings),
    )
    for text in ("My code is QX-4410.", words(100)):
        await say(client, text)
    event = await order(client, compact={})
    await say(client, "And now?")
    return event, model


@pytest.mark.parametrize("most", [10**6, 3000, 500])
async def test_a_summary_gets_as_high_a_limit_as_the_model_takes(serve, most):
    def summarise(request):
        if request.body["max_tokens"] > most:
            return Reply(status=400, error="Valeur trop grande.")
        return f"Limit {request.body['max_tokens']}"

    event, _ = await compacted(serve, summarise, max_output_tokens=64)
    assert event.context_compacted.summary == f"Limit { {3000: 2048, 500: 64}.get(most, 16000) }"


@pytest.mark.parametrize(
    "bad", [Reply("The user", finish="length"), words(20_000)], ids=["cut", "long"]
)
async def test_a_summary_is_never_kept_in_part(serve, bad):
    event, model = await compacted(serve, lambda _: bad)
    assert event.compaction_failed.failure.reason == "NO_SUMMARY"
    assert event.compaction_failed.usage.output_tokens
    assert "QX-4410" in seen(model.requests[-1])


async def test_a_cut_summary_is_asked_for_again_with_more_room(serve):
    replies = iter([Reply("The user", finish="length"), "Whole."])
    event, model = await compacted(serve, lambda _: next(replies))
    first, second = (request.body["max_tokens"] for request in summaries(model))
    assert event.context_compacted.summary == "Whole." and second > first


def page(number: int) -> str:
    """Gives a page."""
    return words(600)


@pytest.mark.parametrize("api", APIS)
async def test_the_task_its_steers_and_its_skill_outlast_compactions(serve, api, tmp_path):
    (tmp_path / "SKILL.md").write_text("---\nname: audit\ndescription: How.\n---\nNever round.")
    calls = iter(
        [Call("load_skill", {"name": "audit"}), *(Call("page", {"number": n}) for n in range(18))]
    )

    def script(request):
        return "Pages were read." if asks_for_summary(request) else next(calls, "Done.")

    config = with_tools(page, skills=[str(tmp_path)], context_window=6000)
    client, model = await serve(script, api=api, **config)
    await client.CreateSession(session_id="s")
    options = {"checkpoints": {"before_model": True}}
    await client.submit(command(send={"input": {"text": "Audit L-77."}, "options": options}))
    await order(client, resume={})
    await order(client, steer={"input": {"text": "Use euros."}})
    while (await client.session("s")).active_turn:
        await order(client, resume={})
    assert len(await bodies(client, "context_compacted")) >= 2
    for text in ("Audit L-77.", "Use euros.", "Never round."):
        assert seen(model.requests[-1]).count(text) == 1

    await import_(client, await export(client), "copy")
    await order(client, "copy", compact={})
    await say(client, "Thanks.", "copy")
    assert "Never round." in seen(model.requests[-1]) and "L-77" not in seen(model.requests[-1])


async def test_a_task_too_large_to_carry_is_summarised(serve):
    calls = iter(Call("page", {"number": n}) for n in range(6))
    client, model = await serve(
        lambda request: "Notes." if asks_for_summary(request) else next(calls, "Done."),
        **with_tools(page, context_window=4000),
    )
    assert await say(client, words(1500, "task")) == "Done."
    assert "task task" not in seen(model.requests[-1])
