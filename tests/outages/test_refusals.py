"""Evidence tells an account's fault from size and from content, whatever the provider's words."""

import asyncio
import itertools
import json
import random

import pytest

from sojourn import v1 as pb
from sojourn_server.models.evidence import MAX_PROBES, PROBE
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import command, reason, refusal, steer
from tests.history.support import (
    APIS,
    agent,
    asks_for_summary,
    bodies,
    lookup,
    order,
    plain,
    say,
    seen,
    show,
    with_tools,
    words,
)
from tests.models.support import chunk, sse
from tests.outages.support import (
    FALLBACK,
    Provider,
    begin,
    logged,
    poisoned,
    probes,
    start,
    untouched,
)
from tests.workflows.support import Instance, one_step

STATUSES = [400, 403, 404, 413, 422, 429, 500]
NO = Reply(status=400, error="不支持的内容")
ACCOUNT_FAULTS = [
    *((status, "Ihr Ausgabenlimit ist erreicht.") for status in STATUSES),
    (400, "账户已欠费"),
    (400, "Unrecognized request argument supplied: seed"),
    (400, "Spending cap hit. Limit 100, requested 120."),
    (404, "No endpoints found matching your data policy"),
    (403, "Your account was flagged for violating our usage policy."),
    (403, "Request blocked: this key is held for moderation."),
    (403, {"error": {"code": "service_control_policy", "message": "Explicit deny."}}),
    (403, {"error": {"type": "policy_violation", "code": "access_terminated"}}),
    (400, "The moderation add-on is not enabled."),
    (500, "The request was rejected as the moderation service is down."),
]


@pytest.mark.parametrize(("status", "error"), ACCOUNT_FAULTS)
async def test_an_accounts_fault_leaves_the_context_and_tries_the_fallback(serve, status, error):
    config = with_tools(lookup, patience=0)
    config["agents"]["backed"] = FALLBACK
    client, _ = await serve(provider := Provider(), **config)
    await say(client, "use lookup")
    provider.fault = Reply(status=status, error=error, headers={"x-request-id": "req_7"})
    for text in ("two", "three"):
        failure = (await client.run(text)).turn.result.failure
        assert f"HTTP {status}" in failure.message and failure.provider_request_id == "req_7"
    assert await say(client, "hi", "other", agent={"name": "backed"}) == "ok"
    provider.fault = None
    assert await untouched(client) and await untouched(client, "other")
    preview = (await client.PreviewRequest(session_id="s")).body_json
    assert all(text in preview for text in ("use lookup", "found", "two", "three"))


@pytest.mark.parametrize(
    ("status", "error"),
    [
        *((status, "Слишком длинный запрос") for status in STATUSES),
        (400, "The input plus max_tokens is more than we can take."),
        (429, "Request too large on tokens per min (TPM): Limit 3000, Requested 3400."),
    ],
)
async def test_an_overflow_in_any_words_compacts(serve, time, status, error):
    provider = Provider(Reply(status=status, error=error), lambda request: request.tokens > 3000)
    client, _ = await serve(provider, scheduler=False)
    for number in range(5):
        assert (await time.run(client, f"{number} {words(600)}")).text == "ok"
    assert await bodies(client, "context_compacted")
    assert not await bodies(client, "content_withdrawn")


@pytest.mark.parametrize("status", [400, 500])
async def test_a_summary_that_overflows_in_unknown_words_is_read_in_slices(serve, time, status):
    provider = Provider(hits=lambda r: r.tokens > 3000)
    client, model = await serve(provider, scheduler=False)
    for number in range(6):
        await say(client, f"part{number} {words(2000)}")
    provider.fault = Reply(status=status, error="Trop long")
    assert (await time.run(client, "go on")).text == "ok"
    read = "".join(r.text for r in model.requests if asks_for_summary(r) and r.tokens <= 3000)
    assert all(f"part{number}" in read for number in range(5))
    assert "could not be summarised" not in seen(model.requests[-1])


async def test_an_output_limit_above_the_window_is_not_an_overflow(serve):
    fault = Reply(status=400, error="This model's maximum context length is 4096 tokens.")
    client, _ = await serve(Provider(fault), **agent(max_output_tokens=8000))
    assert (await client.run("hi")).turn.result.failure.reason == "PROFILE_REFUSED"
    assert await untouched(client)


async def test_a_refused_probe_is_forgotten_once_the_account_works(serve):
    client, model = await serve(provider := Provider(NO))
    await client.run("one")
    provider.hits = poisoned
    await say(client, "two")
    assert "left out" in (await client.run("POISON")).turn.result.failure.message
    await say(client, "three")
    assert "POISON" not in seen(model.requests[-1])


@pytest.mark.parametrize(
    ("status", "error"),
    [
        *((status, "Contenido no válido") for status in STATUSES),
        (403, "<html>Request blocked by the firewall's security policy</html>"),
        (400, "Cannot parse 'my credit balance is POISON'"),
    ],
)
async def test_a_refused_message_alone_is_withdrawn(serve, time, status, error):
    provider = Provider(Reply(status=status, error=error), poisoned)
    client, model = await serve(provider, scheduler=False)
    await say(client, "one")
    failure = (await time.run(client, "POISON")).failure
    assert failure.reason == "REQUEST_REJECTED" and f"HTTP {status}" in failure.message
    assert "refused the request" in failure.message
    await say(client, "two")
    assert seen(model.requests[-1]) == "one\nok\ntwo"
    assert not await bodies(client, "compaction_started")


async def test_a_safety_stop_ends_a_step_with_no_more_attempts(serve):
    client, model = await serve(lambda _: Reply(finish="refused"), workflows=one_step())
    assert (await (await Instance.open(client)).failure()).reason == "REFUSED"
    assert len(model.requests) == 1


async def test_a_probe_leaves_room_for_a_budget_that_the_config_sets(serve):
    def script(request):
        if request.body.get("max_tokens", 4096) <= request.body["thinking"]["budget_tokens"]:
            return Reply(status=400, error="The limit must be above the budget.")
        return NO if poisoned(request) else "ok"

    client, model = await serve(script, **agent(extra_body={"thinking": {"budget_tokens": 1024}}))
    await say(client, "one")
    assert (await client.run("POISON")).turn.result.failure.reason == "REQUEST_REJECTED"
    await say(client, "two")
    assert seen(model.requests[-1]) == "one\nok\ntwo"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("where", ["start", "end"])
async def test_a_turn_goes_on_without_a_refused_result(serve, api, where):
    def page() -> str:
        """Reads a page."""
        return f"POISON {words(200)}" if where == "start" else f"Title {words(200)} POISON"

    client, model = await serve(Provider(NO, poisoned), api=api, **with_tools(page, lookup))
    await say(client, "use page lookup")
    refused, other = (result.text for result in model.requests[-1].results)
    assert "refused" in refused and refused.startswith("Title") == (where == "end")
    assert other == "found" and model.requests[-1].text == "use page lookup"


async def test_a_refused_steer_leaves_the_turns_own_message(serve):
    client, model = await serve(Provider(NO, poisoned))
    model.add(Reply(hold=(gate := Gate())))
    await start(client, "one")
    await gate.reached
    await client.submit(steer("POISON"))
    assert (await client.until(lambda s: not s.active_turn)).last_result.failure.reason
    await say(client, "two")
    assert seen(model.requests[-1]).split() == ["one", "two"]


async def test_a_refused_image_takes_no_earlier_message_with_it(serve):
    provider = Provider(hits=lambda request: any(message.media for message in request.messages))
    client, model = await serve(provider)
    await show(client)
    provider.fault = NO
    assert (await show(client)).result.failure.reason == "REQUEST_REJECTED"
    await say(client, "next")
    assert seen(model.requests[-1]).count("look") == 1


@pytest.mark.parametrize("api", APIS)
async def test_old_messages_and_replies_that_are_now_refused_go_together(serve, api):
    client, model = await serve(provider := Provider(hits=poisoned), api=api)
    model.add("a", "POISON", "c", "d", "e")
    for text in ("1", "2", "3", "POISON 4", "5"):
        await say(client, text)
    provider.fault = NO
    await say(client, "6")
    assert seen(model.requests[-1]).split("\n") == [
        *("1", "a", "2", "[This reply is left out.]", "3", "c"),
        *("Continue.", "d", "5", "e", "6"),
    ]


async def test_a_refused_summary_is_withdrawn(serve):
    provider = Provider(NO, poisoned, lambda r: "POISON" if asks_for_summary(r) else "ok")
    client, model = await serve(provider)
    for text in (words(400), "two"):
        await say(client, text)
    assert (await order(client, compact={})).HasField("context_compacted")
    await say(client, "three")
    assert seen(model.requests[-1]).endswith("two\nok\nthree")


@pytest.mark.parametrize("fault", [NO, Reply(finish="refused")], ids=["rejected", "stopped"])
@pytest.mark.parametrize("texts", [("POISON", "fine"), ("fine", "POISON")])
async def test_an_unanswered_message_goes_only_if_it_is_at_fault(serve, fault, texts):
    client, model = await serve(provider := Provider(Reply(status=401)))
    await client.run(texts[0])
    provider.fault, provider.hits = fault, poisoned
    await client.run(texts[1])
    await say(client, "next")
    assert seen(model.requests[-1]).count("fine") == 1


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("pattern", [0.3, 0.6, "xo", "xxo", "xxxo"])
async def test_a_flaky_provider_costs_no_context(serve, time, caplog, status, pattern):
    dice, cycle = random.Random(1), itertools.cycle(str(pattern))

    def fails(_):
        return next(cycle) == "x" if isinstance(pattern, str) else dice.random() < pattern

    provider = Provider(Reply(status=status, error="?"), fails)
    settings = {"scheduler": False, "providers": {"scripted": {"retries": 0}}}
    client, _ = await serve(provider, **settings, **with_tools(lookup))
    for number in range(20):
        await time.run(client, f"message {number}")
        time.advance(20)
    assert await untouched(client) and not logged(caplog, "left out")


def stopped(code):
    return {"error": {"type": "invalid_request_error", "code": code, "message": "Stopped."}}


STOPS = {
    "200": Reply("I cannot", finish="refused"),
    "403": Reply(status=403, error=stopped("misalignment_policy_violation")),
    "stream": Reply(raw=sse(chunk(content="Well"), stopped("bio_policy"))),
    "azure": Reply(status=400, error=stopped("content_filter")),
    "words": Reply(status=400, error="Output blocked by content filtering policy"),
    "flagged": Reply(status=403, error='m requires moderation. Your input was flagged for "x"'),
}


@pytest.mark.parametrize("stop", STOPS)
async def test_a_policy_stop_is_sent_once_and_the_next_message_works(serve, stop):
    client, model = await serve(Provider(STOPS[stop], poisoned), **agent(**FALLBACK))
    await say(client, "one")
    assert (await client.run("POISON")).turn.result.failure.reason == "REFUSED"
    assert len(model.requests) == 2
    assert reason(await refusal(client.submit(command(retry={})))) == "TURN_NOT_RETRYABLE"
    await say(client, "two")
    assert seen(model.requests[-1]) == "one\nok\ntwo"


async def test_a_turn_that_is_stopped_for_a_result_cannot_be_retried(serve):
    client, _ = await serve([Call("lookup"), STOPS["403"]], **with_tools(lookup))
    assert (await client.run("go")).turn.result.failure.reason == "REFUSED"
    assert reason(await refusal(client.submit(command(retry={})))) == "TURN_NOT_RETRYABLE"


async def test_a_stopped_reply_does_not_pass_an_output_guard_by(serve):
    def allow(text):
        return None

    client, _ = await serve([Reply("SECRET", finish="refused")], **agent(output_guards=[allow]))
    assert (await client.run("hi")).turn.result.failure.reason == "REFUSED"
    assert "SECRET" not in str(await client.events())


def odd(value: str) -> str:
    """Has a schema that the provider refuses."""
    return value


@pytest.mark.parametrize("api", APIS)
async def test_a_refused_tool_is_left_out_and_named(serve, caplog, api):
    provider = Provider(NO, lambda request: "odd" in request.tools)
    client, model = await serve(provider, api=api, **with_tools(odd, lookup))
    await say(client, "use lookup")
    before = len(model.requests)
    await say(client, "hi", "other")
    (request,) = model.requests[before:]
    assert list(request.tools) == ["lookup", "read_result"]
    assert len(logged(caplog, "refuses the tool 'odd'")) == 1 and await untouched(client)
    assert (await client.PreviewRequest(session_id="other")).refused_tools == ["odd"]


async def test_a_model_that_takes_no_tools_is_an_error_of_the_config(serve, caplog):
    fault = Reply(status=400, error="this model does not support tools")
    client, _ = await serve(Provider(fault, lambda request: request.tools), **with_tools(lookup))
    assert "does not support tools" in (await client.run("hi")).turn.result.failure.message
    assert await untouched(client) and not logged(caplog, "left out")


async def test_500_sessions_share_their_probes(serve):
    client, model = await serve(Provider(NO))
    answers = await asyncio.gather(*(client.run("hi", f"s{number}") for number in range(500)))
    assert {answer.turn.status for answer in answers} == {pb.TURN_STATUS_FAILED}
    assert 1 <= len(probes(model)) <= 4 and len(model.requests) <= 504


def metered(hits, script=plain):
    """Each request that is answered costs one output token. Gives those requests too."""
    answered = []

    def answer(request):
        answered.append(request)
        return Reply("OK" if request.text == PROBE else script(request), usage=(10, 1))

    return Provider(NO, hits, answer), answered


async def test_probes_are_bounded_and_counted_as_usage(serve):
    provider, answered = metered(lambda _: False)
    client, model = await serve(provider)
    for number in range(40):
        await say(client, "POISON" if number % 2 else "fine")
    provider.hits = poisoned
    await say(client, "last")
    assert len(model.requests) - 40 < 4 * MAX_PROBES
    assert (await client.session()).usage.output_tokens == len(answered)


def once(hits):
    tries = itertools.count()
    return lambda request: hits(request) and not next(tries)


async def test_a_summarys_probes_are_counted(serve):
    provider, answered = metered(once(asks_for_summary))
    client, model = await serve(provider)
    for text in (words(400), "two"):
        await say(client, text)
    assert (await order(client, compact={})).HasField("context_compacted")
    assert probes(model) and (await client.session()).usage.output_tokens == len(answered)


@pytest.mark.parametrize("asker", ["planner", "judge"])
async def test_the_probes_of_a_planner_and_a_judge_are_counted(serve, asker):
    plan = {"stop": True, "delay_seconds": None, "reason": "done"}
    verdict = json.dumps(plan if asker == "planner" else {"feedback": "", "passed": True})
    provider, answered = metered(
        lambda request: request.instructions and request.text != PROBE and not probes(model),
        lambda _: verdict,
    )
    step = {"participant": "default", "task": "Write.", "checks": ["j"]}
    checks = {"j": {"judge": "scripted:model", "criteria": "Good."}}
    client, model = await serve(provider, checks=checks, workflows={"w": {"steps": {"a": step}}})
    if asker == "judge":
        await client.StartWorkflow(name="w", session_id="s")
    else:
        spec = {"input": {"text": "Go."}, "model_planner": {}, "limits": {"unlimited": True}}
        await begin(client, command(start_loop={"spec": spec}))
    session = await client.until(lambda s: s.status == pb.SESSION_STATUS_FINISHED)
    assert probes(model) and session.usage.output_tokens == len(answered)
