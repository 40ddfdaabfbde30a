"""A redacted message leaves the store and the model's context, and its session goes on."""

import asyncio
import hashlib

import pytest

from sojourn import v1 as pb
from sojourn_server.core.session.remarks import MAX_ANNOTATION_BYTES
from sojourn_server.core.units import digest
from sojourn_server.testing import Gate, Reply
from tests.erasure.support import (
    MARK,
    answer,
    at_rest,
    call,
    check_gone,
    exported,
    imported,
    obedient,
    position,
    redact,
    running,
    stored,
)
from tests.harness import (
    command,
    kinds,
    reason,
    refusal,
    send,
    steer,
    until,
)
from tests.history.support import APIS

APPROVE = {"decision": pb.DECISION_APPROVE}


@pytest.mark.parametrize("api", APIS)
async def test_a_message_goes_with_the_reasoning_and_the_summaries_that_saw_it(tmp_path, api):
    async with running(tmp_path, api=api) as client:
        for text in ("think", f"My password is {MARK}", "think", call("keep", text="a"), "think"):
            await client.run(text)
        for _ in range(2):
            await client.run("And so on. " * 300)
            await client.submit(command(compact={}))
            await at_rest(client)
            await client.run("think")
        before = await client.events()
        assert all(
            MARK in e.context_compacted.summary for e in before if e.context_compacted.summary
        )

        (done,) = await redact(client, "turn_queued", which=1)
        *after, record = await client.events()
        assert record.message_redacted == done.redacted
        assert kinds(after) == kinds(before)
        changed = kinds(after[seq - 1] for seq in done.redacted.seqs)
        assert changed == ["turn_queued", "context_compacted", "context_compacted"]
        assert after[: done.redacted.seq - 1] == before[: done.redacted.seq - 1]
        await check_gone(client, tmp_path)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("say It is MARK.", "assistant_message"),
        ("say It is MARK.", "turn_finished"),
        (call("keep", text=MARK), "assistant_message"),
        (call("keep", text=MARK), "tool_started"),
        (call("fetch"), "tool_finished"),
        (call("fetch", times=20_000), "tool_finished"),
    ],
)
async def test_a_reply_arguments_and_a_result_go_with_their_copies(tmp_path, api, text, kind):
    async with running(tmp_path, api=api) as client:
        await client.run(text)
        assert MARK.encode() in stored(tmp_path)
        await redact(client, kind)
        await check_gone(client, tmp_path)


async def test_a_result_goes_with_what_the_model_read_on_in_it(tmp_path):
    async with running(tmp_path) as client:
        await client.run(call("fetch", times=20_000))
        result = (await client.events())[await position(client, "tool_finished") - 1].tool_finished
        blob_id = result.result.attachments[0].blob_id
        await client.run(call("read_result", id=blob_id, offset=50_000))
        assert MARK in client.model.requests[-1].results[0].text
        await redact(client, "tool_finished")
        await check_gone(client, tmp_path)


async def test_a_background_result_goes_with_the_turn_that_brought_it(tmp_path):
    async with running(tmp_path) as client:
        await client.run(call("later"))
        await until(client.events, lambda events: kinds(events).count("turn_finished") == 2)
        await redact(client, "tool_finished")
        await check_gone(client, tmp_path)


@pytest.mark.parametrize("kind", ["assistant_message", "wait_started", "wait_ended"])
async def test_arguments_go_from_their_review_and_with_a_reviewers_edit(tmp_path, kind):
    async with running(tmp_path) as client:
        await client.run(call("pay", text=MARK))
        sent = await answer(client, "review", arguments_json=f'{{"text": "{MARK}!"}}', **APPROVE)
        await redact(client, kind)
        assert digest(sent) not in stored(tmp_path)
        await check_gone(client, tmp_path)


@pytest.mark.parametrize("kind", ["wait_ended", "tool_finished"])
async def test_an_answer_to_a_question_goes_with_the_result_that_it_became(tmp_path, kind):
    async with running(tmp_path) as client:
        await client.run(call("ask_user", question="Which?"))
        sent = await answer(client, "answer", text=MARK)
        await redact(client, kind)
        assert digest(sent) not in stored(tmp_path)
        assert (await client.submit(sent)).duplicate
        await check_gone(client, tmp_path)


@pytest.mark.parametrize(
    ("text", "kind"), [(f"It is {MARK}", "turn_queued"), ("say MARK", "assistant_message")]
)
async def test_a_message_goes_with_what_guards_said_of_it(tmp_path, text, kind):
    async with running(tmp_path) as client:
        await client.run(text, agent={"name": "guarded"})
        await answer(client, "review", comment=f"{MARK} is fine", **APPROVE)
        await redact(client, kind)
        await check_gone(client, tmp_path)


async def test_a_steer_goes_with_its_digest_and_its_repeat_is_still_known(tmp_path):
    gate = Gate()

    def script(request):
        return Reply(["Once ", gate]) if request.text == "story" else obedient(request)

    async with running(tmp_path, script) as client:
        await client.CreateSession(session_id="s")
        stream = await client.attach("s")
        await client.submit(send("story"))
        await stream.until(lambda: stream.preview)
        ack = await client.submit(sent := steer(f"Use {MARK}"))
        await stream.result()
        assert digest(sent) in stored(tmp_path)

        (done,) = await redact(client, "turn_steered")
        assert await stream.next("message_redacted") == done.redacted
        assert digest(sent) not in stored(tmp_path)
        again = await client.submit(sent)
        assert (again.duplicate, again.seq) == (True, ack.seq)
        assert list(await redact(client, "turn_steered")) == [done]
        assert kinds(await client.events()).count("message_redacted") == 1
        await check_gone(client, tmp_path)


async def test_files_and_a_very_large_message_go_and_a_file_sent_again_is_named(tmp_path):
    files = [MARK.encode(), f"{MARK} ".encode() * 9000, b"sent twice"]
    attachments = [{"name": f"{MARK}.txt", "data": data} for data in files]
    limits = {"agents": {"default": {"context_window": 10**7, "tools": ["keep"]}, "helper": {}}}
    async with running(tmp_path, **limits) as client:
        message = {"text": f"{MARK} " * 120_000, "attachments": attachments}
        await client.RunTurn(session_id="s", agent={}, input=message)
        again = {"text": "Hi", "attachments": [{"name": "a.txt", "data": files[2]}]}
        await client.RunTurn(session_id="s", input=again)

        (done,) = await redact(client, "turn_queued")
        assert done.redacted.quoting_seqs == [await position(client, "turn_queued", which=1)]
        kept = [hashlib.sha256(data).hexdigest().encode() in stored(tmp_path) for data in files]
        assert kept == [False, False, True]
        await check_gone(client, tmp_path)


async def test_a_loops_message_goes_from_every_iteration_once_the_loop_has_ended(tmp_path):
    spec = {"input": {"text": f"Check {MARK}"}, "signal_key": "go", "every": {"seconds": 3600}}
    async with running(tmp_path) as client:
        await client.CreateSession(session_id="s")
        await client.submit(command(start_loop={"spec": spec | {"limits": {"unlimited": True}}}))
        await client.until(lambda session: session.loops[0].iterations == 1)
        await client.submit(command(signal={"key": "go", "payload_json": f'"{MARK}"'}))
        await client.until(lambda session: session.loops[0].iterations == 2)
        assert reason(await refusal(redact(client, "turn_queued", which=1))) == "SESSION_BUSY"
        await client.submit(command(stop_loop={"loop": 1}))
        await redact(client, "turn_queued", which=1)
        await check_gone(client, tmp_path)


async def test_a_workflows_input_goes_and_its_start_can_still_be_repeated(tmp_path):
    start = pb.StartWorkflowRequest(name="job", session_id="s", input_json=f'"{MARK}"')
    async with running(tmp_path) as client:
        await client.stub.StartWorkflow(start)
        await at_rest(client)
        done, in_participant = await redact(client, "turn_queued")
        assert done.related_session_ids == [in_participant.session_id]
        assert digest(start) not in stored(tmp_path)
        assert (await client.stub.StartWorkflow(start)).workflow.input_json == "{}"
        await check_gone(client, tmp_path)


async def test_every_copy_that_shares_the_message_loses_it_and_no_other(tmp_path):
    labels = {name: name for name in "abcdefg"}
    async with running(tmp_path) as client:
        await client.run("Hello", metadata=labels)
        await client.ForkSession(session_id="s", new_session_id="early")
        await asyncio.gather(client.run(f"It is {MARK}"), client.run("Something else", "early"))
        for source, name in (("s", "middle"), ("middle", "late"), ("s", "sibling")):
            await client.ForkSession(session_id=source, new_session_id=name)
        await client.DeleteSession(session_id="middle")
        await imported(client, await exported(client), "restored")
        early = await client.events("early")

        done = await redact(client, "turn_queued", "late", which=1)
        assert [each.session_id for each in done] == ["late", "s", "sibling", "restored"]
        assert await client.events("early") == early
        await check_gone(client, tmp_path)


async def test_what_the_model_made_of_it_is_named_and_can_be_redacted_in_turn(tmp_path):
    async with running(tmp_path) as client:
        await client.run(call("remember", text="earlier"), metadata={"user": "ada"})
        await client.run(f"我的密码是{MARK}")
        for text in ("say Use MARK.", call("remember", text=MARK), call("helper", task=MARK)):
            await client.run(text)

        (done,) = await redact(client, "turn_queued", which=1)
        holding = [e.seq for e in await client.events() if MARK in str(e)]
        assert list(done.redacted.quoting_seqs) == holding
        for seq in holding:
            await client.RedactMessage(session_id="s", seq=seq)
        ((memory_id,), (child,)) = done.memory_ids, done.related_session_ids
        await client.DeleteMemories(id=memory_id)
        in_child, _ = await redact(client, "turn_queued", child)
        assert in_child.related_session_ids == ["s"]
        await check_gone(client, tmp_path)


async def test_a_title_that_repeats_the_message_goes_with_it(tmp_path):
    async with running(tmp_path) as client:
        await client.run(MARK, owner="ada", annotations={"title": MARK, "folder": "Home"})
        await client.submit(command(annotate={"values": {"last": MARK}}))
        await client.submit(command(feedback={"turn": 1, "rating": 2, "comment": f"{MARK}?"}))
        await client.ForkSession(session_id="s", new_session_id="fork")
        done, _ = await redact(client, "turn_queued")
        assert done.redacted.quoting_seqs == [await position(client, "feedback_given")]
        await redact(client, "feedback_given")
        for listed in (await client.ListSessions(owner="ada")).sessions:
            assert sorted(listed.annotations.values()) == ["Home", "[redacted]", "[redacted]"]
        await check_gone(client, tmp_path)


@pytest.mark.parametrize("which", [0, 1])
async def test_a_message_goes_from_the_turns_that_regenerated_it(tmp_path, which):
    async with running(tmp_path) as client:
        await client.run(f"It is {MARK}")
        for _ in range(2):
            await client.submit(command(rewind={"regenerate": True}))
            await at_rest(client)
        await redact(client, "turn_queued", which=which)
        await check_gone(client, tmp_path)


@pytest.mark.parametrize(
    ("text", "kind"), [(call("keep", text=MARK), "tool_started"), (call("fetch"), "tool_finished")]
)
async def test_a_call_goes_from_what_a_rewind_told_the_model(tmp_path, text, kind):
    async with running(tmp_path) as client:
        await client.run(text)
        await client.submit(command(rewind={}))
        await client.run("think")
        assert MARK.encode() in client.model.requests[-1].raw
        await redact(client, kind)
        await check_gone(client, tmp_path)


async def test_a_message_of_a_history_goes_with_the_digest_of_that_history(tmp_path):
    history = [{"role": "user", "text": MARK}, {"role": "assistant", "text": "Noted."}]
    async with running(tmp_path) as client:
        await client.CreateSession(session_id="s", history=history)
        origin = (await client.events())[0].command_digest
        await redact(client, "turn_queued")
        assert origin not in stored(tmp_path)
        await client.CreateSession(session_id="s", history=history)
        await check_gone(client, tmp_path)


async def test_open_work_keeps_its_own_message_and_no_other(tmp_path):
    async with running(tmp_path) as client:
        await client.run(f"It is {MARK}")
        await client.run(call("pay", text="rent"))
        error = await refusal(redact(client, "turn_queued", which=1))
        assert (reason(error), "turn 2" in error.details()) == ("SESSION_BUSY", True)
        await redact(client, "turn_queued")
        await answer(client, "review", **APPROVE)
        assert client.model.requests[-1].results[0].text == "Kept."
        await check_gone(client, tmp_path)


async def test_a_stand_in_does_not_take_annotations_past_their_limit(tmp_path):
    full = {"a": MARK, "b": "x" * (MAX_ANNOTATION_BYTES - len(MARK) - 2)}
    async with running(tmp_path) as client:
        await client.run(MARK, annotations=full)
        await redact(client, "turn_queued")
        await check_gone(client, tmp_path)
