import grpc
import pydantic
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Review
from sojourn_server.testing import Gate, Reply
from tests.sdk.support import joined, kinds, until


class City(pydantic.BaseModel):
    name: str


def test_call_gives_a_flat_reply(session, model):
    model.add(Reply("Hello there.", usage=(7, 3)))
    usage = pb.Usage(input_tokens=7, output_tokens=3)
    assert session.call("hi") == sojourn.Reply(1, "completed", "Hello there.", "stop", usage)
    assert str(session.call("again")) == "You said: again"


def test_settings_reach_the_model(client, model):
    session = client.session(instructions="Be brief.", temperature=0.5, metadata={"user": "7"})
    session.call("hi", extra_instructions="In verse.", top_p=0.25, temperature=None)
    [request] = model.requests
    assert (request.body["temperature"], request.body["top_p"]) == (0.5, 0.25)
    assert "Be brief." in request.instructions
    assert b"In verse." in request.raw
    assert session.info().metadata == {"user": "7"}


def test_an_id_alone_must_exist_and_a_setting_creates_it(client):
    for use in (lambda s: s.call("hi"), lambda s: s.cast("hi"), lambda s: s.transcript()):
        with pytest.raises(sojourn.NotFoundError, match="ticket") as raised:
            use(client.session("ticket"))
        assert raised.value.reason == "SESSION_NOT_FOUND"
    assert client.session("ticket", agent="default").call("one").turn == 1
    assert client.session("ticket", instructions="Other.").cast("two") == 2
    assert client.session("ticket", instructions="Other.").call("three").turn == 3
    assert client.session("ticket").info().agent.instructions == ""


def test_a_refusal_has_its_status_and_the_session_goes_on(client, session):
    with pytest.raises(sojourn.NotFoundError, match="nobody"):
        client.session(agent="nobody").call("hi")
    with pytest.raises(sojourn.InvalidArgumentError) as raised:
        session.call("")
    assert raised.value.reason
    with pytest.raises(sojourn.FailedPreconditionError) as raised:
        session.steer("left", turn=9)
    assert raised.value.reason == "TURN_NOT_ACTIVE"
    assert session.call("hi").turn == 1


def test_a_failed_turn_raises(session, model):
    model.add(Reply(status=401, error="bad key"))
    with pytest.raises(sojourn.TurnFailedError) as raised:
        session.call("hi")
    error, failure = raised.value, session.info().last_result.failure
    assert (error.code.value[0], error.reason) == (failure.code, failure.reason)
    assert (error.message, error.reply.status) == (failure.message, "failed")
    with pytest.raises(sojourn.TurnFailedError):
        session.wait(1)
    assert session.call("again").text.endswith("again")


def test_text_streams_before_the_reply_ends(session, model):
    gate = Gate()
    model.add(Reply(["Once ", gate, "upon a time."]))
    with session.stream("story") as stream:
        assert stream.turn == 1
        assert next(stream) == "Once "
        with pytest.raises(RuntimeError, match="read to the end"):
            _ = stream.reply
        gate.open()
        assert "".join(stream) == "upon a time."
    assert stream.reply.text == "Once upon a time."


@pytest.mark.parametrize(("second", "discards"), [("Once upon", 0), ("Never", 1)])
def test_a_model_that_starts_again_repeats_no_text(session, model, second, discards):
    gate = Gate()
    model.add(Reply(["Once ", gate], drop=True), second)
    stream = session.stream("story")
    chunks = [next(stream)]
    gate.open()
    chunks += stream
    assert joined(chunks) == stream.reply.text == second
    assert sum(chunk.discard > 0 for chunk in chunks) == discards


def test_one_thread_steers_while_another_streams(session, model, threads):
    model.add(Reply(["Going left", Gate()]), "Going right")
    stream = session.stream("go")
    first = next(stream)
    rest = threads.submit(list, stream)
    assert session.steer("no, right") == 1
    assert joined([first, *rest.result()]) == "Going left\n\nGoing right"
    assert stream.reply.text == "Going right"


def test_a_cancelled_turn_returns_its_text(session, model):
    model.add(Reply(["Half", Gate()]))
    stream = session.stream("go")
    assert next(stream) == "Half"
    session.cancel()
    reply = stream.finish()
    assert (reply.status, reply.text, reply.finish_reason) == ("cancelled", "Half", "interrupted")


def test_cast_queues_and_wait_finds_any_turn(session, model):
    gate = Gate()
    model.add(Reply("first", hold=gate))
    assert [session.cast(f"n{number}") for number in range(1, 21)] == list(range(1, 21))
    assert (session.active_turn(), session.queue()) == (1, list(range(2, 21)))
    with pytest.raises(sojourn.FailedPreconditionError):
        session.call("now", only_if_idle=True)
    gate.open()
    assert session.wait().text == "You said: n20"
    assert (session.wait().turn, session.wait(1).text, session.active_turn()) == (20, "first", None)
    assert joined(session.follow(2)) == "You said: n2"
    assert [turn.number for turn in session.turns()] == list(range(1, 21))
    with pytest.raises(sojourn.NotFoundError, match="no turn 21"):
        session.wait(21)


def test_waiting_for_no_turn_is_an_error(session):
    with pytest.raises(sojourn.NotFoundError, match="no turn yet"):
        session.wait()


def test_callers_that_share_a_session_each_get_their_own_reply(session, threads):
    replies = threads.map(lambda number: session.call(f"n{number}").text, range(40))
    assert list(replies) == [f"You said: n{number}" for number in range(40)]


def test_a_timeout_leaves_the_turn_running(session, model):
    gate = Gate()
    model.add(Reply(["Slow", gate, "ly"]))
    with session.stream("go"):
        gate.reached.wait()
    with pytest.raises(sojourn.DeadlineExceededError, match=r"^no answer in 0\.05 s"):
        session.wait(timeout=0.05)
    stream = session.follow()
    assert next(stream) == "Slow"
    gate.open()
    assert stream.finish().text == "Slowly"


def test_a_command_id_gets_the_first_turn_again(client, session, model):
    gate = Gate()
    model.add(Reply(["One", gate, " only"]))
    session.cast("hi", command_id="order-7")
    gate.reached.wait()
    repeat = client.session(session.id).stream("hi", command_id="order-7")
    assert next(repeat) == "One"
    gate.open()
    assert repeat.finish() == session.call("hi", command_id="order-7")
    assert (repeat.reply.text, len(model.requests)) == ("One only", 1)


def test_a_command_id_with_other_content_is_refused(client, session):
    session.call("leaves a stream open, in which the next turn's events pile up")
    other = client.session(session.id)
    other.call("hi", command_id="order-7")
    with pytest.raises(sojourn.AlreadyExistsError):
        session.call("something else", command_id="order-7")


def test_a_paused_session_returns_and_is_waited_for_again(session):
    session.pause()
    reply = session.call("hi")
    assert (reply.status, reply.done) == ("paused", False)
    session.resume()
    assert session.wait(reply.turn).text == "You said: hi"


def test_a_checkpoint_returns_unless_the_caller_waits_to_the_end(session, threads):
    assert session.call("hi", checkpoints=pb.Checkpoints(before_model=True)).status == "paused"
    stream = session.follow(until_done=True).__enter__()
    done = threads.submit(stream.finish)
    session.resume()
    assert done.result().text == "You said: hi"


@pytest.mark.parametrize(
    "config", [{"agents": {"default": {"output_guards": [lambda text: Review("Check it.")]}}}]
)
def test_a_held_reply_streams_only_once_it_is_approved(session):
    held = session.stream("hi")
    assert (list(held), held.reply.status) == ([], "waiting")
    [review] = held.reply.waits
    assert session.held_reply(review).text == "You said: hi"
    session.approve(review)
    assert joined(session.follow()) == "You said: hi"


def test_typed_answers(client, model):
    model.add(*['{"name": "Oslo"}'] * 3)
    assert client.session().call("?", output=City).output == City(name="Oslo")
    assert client.session().call("?", output={"type": "object"}).output == {"name": "Oslo"}
    session = client.session(output=City)
    assert session.wait(session.cast("?")).output == City(name="Oslo")


def test_an_answer_that_only_the_model_class_rejects_is_a_typed_error(session, model):
    class Capital(City):
        @pydantic.field_validator("name")
        @classmethod
        def known(cls, name):
            raise ValueError("no capital")

    model.add('{"name": "Bergen"}')
    with pytest.raises(sojourn.TurnFailedError, match="no capital") as raised:
        session.call("?", output=Capital)
    assert raised.value.reply.text == '{"name": "Bergen"}'


def test_an_image_can_be_attached_and_other_things_are_refused_by_name(session, model):
    image = sojourn.Image(b"\x89PNG\r\n\x1a\n", "image/png")
    session.call("look", attachments=[image])
    assert model.requests[0].messages[0].media == ["image/png"]
    for given, cause in [
        ([b"abc"], "not bytes. For bytes, write pb.Attachment"),
        ([None], "not NoneType"),
        ([{"data": b"abc"}], "not dict"),
        (b"abc", "must be a list, not bytes"),
        (image, "must be a list, not Image"),
        (pb.Attachment(), "must be a list, not Attachment"),
    ]:
        with pytest.raises(sojourn.InvalidArgumentError, match=cause):
            session.call("look", attachments=given)


def test_attachments_go_to_the_model_and_can_be_read_back(session, model, tmp_path):
    image = b"\x89PNG\r\n\x1a\n" + bytes(5_000_000)
    (tmp_path / "cat.PNG").write_bytes(image)
    session.call("look", attachments=[tmp_path / "cat.PNG"])
    assert model.requests[0].messages[0].media == ["image/png"]
    assert session.read_blob(session.transcript()[0].attachments[0].blob_id) == image


def test_text_too_large_for_an_event_arrives_whole(session, model):
    text = "long " * 300_000
    model.add(Reply([text]))
    stream = session.stream("go")
    assert joined(stream) == stream.reply.text == text
    assert session.wait(1).text == session.transcript()[1].text == text


def test_updates_follow_the_whole_session(session, model):
    gate = Gate()
    model.add(Reply(["Hel", gate, "lo"]))
    updates = session.updates()
    assert next(updates).attached.id == session.id
    session.cast("hi")
    assert next(update.delta.text for update in updates if update.delta.text) == "Hel"
    gate.open()
    events = (update.event for update in updates if update.HasField("event"))
    assert kinds([next(events), next(events)]) == ["assistant_message", "turn_finished"]


def test_closing_the_client_ends_a_wait_in_another_thread(client, session, model, threads):
    gate = Gate()
    model.add(Reply(hold=gate))
    call = threads.submit(session.call, "hi")
    gate.reached.wait()
    client.close()
    error = call.exception()
    assert (error.code, error.reason) == (grpc.StatusCode.CANCELLED, "CLIENT_CLOSED")


@pytest.mark.parametrize("config", [{"hibernate_after": 0}])
def test_an_idle_session_object_lets_the_session_hibernate(session, model, monkeypatch):
    monkeypatch.setattr("sojourn._connection.SPARE_SECONDS", 0.01)
    session.call("hi")
    until(lambda: session.info().hibernated)
    gate = Gate()
    model.add(Reply(["Half", gate]))
    for _ in session.stream("abandoned"):
        break
    gate.open()
    until(lambda: session.info().hibernated)
    assert session.call("again").turn == 3
