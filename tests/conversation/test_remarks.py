"""Annotations, and feedback on turns."""

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import ScriptedModel
from tests.compatibility.reading import joined
from tests.harness import Client, ServerProcess, command, model_config, reason, refusal

GOOD, BAD = pb.RATING_GOOD, pb.RATING_BAD


def annotate(*remove, **values):
    return command(annotate={"values": values, "remove": remove})


def rate(turn, rating=0, comment=""):
    return command(feedback={"turn": turn, "rating": rating, "comment": comment})


async def feedback(client, session_id="s"):
    found, token = {}, ""
    while True:
        page = await client.ListTurns(session_id=session_id, page_token=token, page_size=2)
        rated = (turn for turn in page.turns if turn.HasField("feedback"))
        found |= {turn.number: (turn.feedback.rating, turn.feedback.comment) for turn in rated}
        if not (token := page.next_page_token):
            return found


async def moved(client, source, target):
    data = await joined(client.ExportSession(session_id=source))
    request = pb.ImportSessionRequest(data=data, session_id=target)
    return (await client.stub.ImportSession(iter([request]))).session


async def test_annotations_change_apart_from_labels_and_never_reach_the_model(serve):
    client, model = await serve()
    await client.run("hi", metadata={"title": "label"}, annotations={"title": "zebra", "a": "1"})
    await client.submit(annotate("a", "absent", title="okapi", empty=""))
    await client.submit(rate(1, BAD, "tapir"))
    session = (await client.run("again", annotations={"title": "ignored"})).session
    assert session.annotations == {"title": "okapi", "empty": ""}
    assert session.metadata == {"title": "label"}
    assert not (await client.ListSessions(metadata={"title": "okapi"})).sessions
    assert len(model.requests) == 2
    assert not any(word in repr(model.requests) for word in ("zebra", "okapi", "tapir"))


async def test_each_way_to_create_takes_annotations_and_a_repeat_keeps_the_first(serve):
    client, _ = await serve()
    assert (await client.attach("a", agent={}, annotations={"n": "1"})).session.annotations["n"]
    for title in ("first", "second"):
        created = await client.CreateSession(session_id="b", annotations={"title": title})
        assert created.session.annotations == {"title": "first"}
    error = await refusal(client.CreateSession(session_id="c", annotations={"n": "x" * 20_000}))
    assert "16 KiB" in error.details()
    assert reason(await refusal(client.session("c"))) == "SESSION_NOT_FOUND"


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (annotate(**{"": "x"}), "key is required"),
        (annotate("a\n"), "printable"),
        (annotate("a", a="1"), "both sets and removes"),
        (annotate(*map(str, range(65))), "more than 64"),
        (annotate(**dict.fromkeys(map(str, range(64)), "")), "more than 64"),
        (annotate(more="é" * 4000), "16 KiB"),
        (rate(0, GOOD), "turn is required"),
        (rate(2, GOOD), "no turn 2"),
        (rate(1, 7), "rating"),
        (rate(1, GOOD, "é" * 2049), "4 KiB"),
    ],
)
async def test_a_remark_beyond_a_limit_changes_nothing(serve, bad, complaint):
    client, _ = await serve()
    before = (await client.run("hi", annotations={"title": "x" * 10_000})).session
    assert complaint in (await refusal(client.submit(bad))).details()
    after = await client.session()
    assert (after.last_seq, after.annotations) == (before.last_seq, before.annotations)


async def test_feedback_is_changed_and_taken_back_also_within_one_commit(serve):
    client, _ = await serve()
    for _ in range(4):
        await client.run("hi")
    stream = await client.attach("s")
    given = [rate(1, GOOD), rate(2, BAD, "Wrong."), rate(3, GOOD), rate(1), rate(2, GOOD), rate(3)]
    for each in [*given, rate(3, comment="Hm."), rate(4)]:
        await stream.call.write(pb.ConverseRequest(command=each))
    await stream.until(lambda: len(stream.acks) == 8)
    assert await feedback(client) == {2: (GOOD, ""), 3: (0, "Hm.")}
    assert (await client.submit(given[1])).duplicate
    await client.submit(rate(3))
    assert await feedback(client) == {2: (GOOD, "")}


async def test_a_fork_keeps_annotations_and_an_export_keeps_feedback_too(serve):
    client, _ = await serve()
    for _ in range(2):
        await client.run("hi", annotations={"title": "Trip"}, owner="ann")
    await client.submit(rate(1, BAD, "No."))
    fork = (await client.ForkSession(session_id="s", new_session_id="fork")).session
    assert (fork.annotations, await feedback(client, "fork")) == ({"title": "Trip"}, {})
    await client.submit(rate(2, GOOD), "fork")
    await client.submit(annotate(title="Branch"), "fork")

    copy = await moved(client, "s", "copy")
    assert copy.activity_time == (await client.session()).activity_time
    await moved(client, "fork", "fork-copy")
    assert await feedback(client, "copy") == await feedback(client) == {1: (BAD, "No.")}
    assert await feedback(client, "fork-copy") == {2: (GOOD, "")}
    listed = (await client.ListSessions(owner="ann")).sessions
    titles = {each.id: each.annotations["title"] for each in listed}
    assert titles == {"s": "Trip", "copy": "Trip", "fork": "Branch", "fork-copy": "Branch"}


async def test_remarks_survive_a_kill_and_start_nothing(tmp_path):
    with ScriptedModel() as model, ServerProcess(tmp_path, model_config(model)) as server:
        async with Client(server.address) as client:
            before = (await client.run("hi", owner="ann")).session
            await client.submit(annotate(title="Kept"))
            await client.submit(rate(1, GOOD, "Kept."))
        server.kill()
        async with Client(server.start().address) as client:
            (after,) = (await client.ListSessions(owner="ann")).sessions
            assert after.annotations == {"title": "Kept"}
            assert (after.last_seq, after.status) == (before.last_seq + 2, before.status)
            assert after.activity_time == before.activity_time
            assert await feedback(client) == {1: (GOOD, "Kept.")}
