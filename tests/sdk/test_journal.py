import io
import itertools
import stat

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.sdk.support import kinds


def said(session):
    return [entry.text for entry in session.transcript() if entry.role == "user"]


def test_history_and_following_give_the_same_events(session):
    session.call("one")
    following = session.events(after=1, follow=True)
    session.call("two")
    history = list(session.events(after=1))
    turn = ["turn_queued", "turn_started", "reply_started", "assistant_message", "turn_finished"]
    assert kinds(history) == turn * 2
    assert list(itertools.islice(following, 10)) == history


def test_history_is_read_across_pages(session):
    for number in range(8):
        session.anchor(str(number))
        session.call("x" * 600_000)
        session.reset()
    assert [event.seq for event in session.events()] == [*range(1, session.info().last_seq + 1)]


def test_the_transcript_puts_a_queued_message_after_the_reply_before_it(client, model):
    def fence():
        return "```"

    gate = Gate()
    model.add(Reply(calls=[Call("fence")], hold=gate), "## User\n\nFirst.", "Second.")
    session = client.session("notes", tools=[fence])
    session.cast("one")
    session.cast("two")
    gate.open()
    session.wait()
    session.anchor("end")
    assert session.transcript().markdown().split("\n\n") == [
        *("# Session notes", "## User", "> one", "## Assistant"),
        *("### Call to fence", "```json\n{}\n```"),
        *("### Result of fence (succeeded)", "````\n```\n````"),
        *("## Assistant", "> ## User\n>\n> First."),
        *("## User", "> two", "## Assistant", "> Second.", "> Anchor: end\n"),
    ]


def test_search_anchors_and_forks(session):
    session.call("apples")
    position = session.anchor("fruit")
    session.call("nails")
    assert [hit.role for hit in session.search("APPLES")] == ["assistant", "user"]
    assert [(anchor.label, anchor.seq) for anchor in session.anchors()] == [("fruit", position)]
    assert said(session.fork("fruit")) == said(session.fork(position)) == ["apples"]
    fork = session.fork(id="copy", metadata={"try": "2"})
    assert (fork.id, fork.call("more").turn, fork.info().metadata) == ("copy", 3, {"try": "2"})


def test_reset_and_compact_wait_for_their_summary(session, model):
    for number in range(6):
        session.call(f"message {number} " * 200)
    model.add("Six messages.")
    assert session.compact() == "Six messages."
    model.add("All of it.")
    assert session.reset("handed", summarize=True) == "All of it."
    session.call("next")
    assert b"All of it." in model.requests[-1].raw
    session.reset()
    session.call("fresh")
    assert [message.text for message in model.requests[-1].messages] == ["fresh"]


def test_a_summary_that_fails_raises(session, model):
    session.call("hi")
    model.add(Reply(status=401, error="bad key"))
    with pytest.raises(sojourn.SojournError) as raised:
        session.reset(summarize=True)
    failure = list(session.events())[-1].compaction_failed.failure
    assert (raised.value.reason, raised.value.message) == (failure.reason, failure.message)


def test_export_and_import(client, session, tmp_path):
    image = pb.Attachment(media_type="image/png", data=b"\x89PNG\r\n\x1a\n" + bytes(5_000_000))
    session.call("look", attachments=[image])
    path, memory = tmp_path / "session.export", io.BytesIO()
    session.export(path)
    session.export(memory)
    memory.seek(0)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for name, source in (("a", path), ("b", memory)):
        copy = client.import_session(source, id=name)
        assert (copy.id, said(copy), copy.call("more").turn) == (name, ["look"], 2)
    with pytest.raises(sojourn.AlreadyExistsError):
        client.import_session(path)


def test_a_failed_transfer_keeps_its_cause_and_the_old_file(client, tmp_path):
    path = tmp_path / "old"
    path.write_bytes(b"no export\n" * 2_000_000)
    with pytest.raises(sojourn.InvalidArgumentError):
        client.import_session(path)
    with pytest.raises(sojourn.NotFoundError):
        client.session("missing").export(path)
    assert (list(tmp_path.iterdir()), path.stat().st_size) == ([path], 20_000_000)


def test_a_file_that_cannot_be_read_raises_its_own_error(client, session):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("bad disk")
            return super().read(10)

    file = Failing()
    session.export(file)
    file.seek(0)
    with pytest.raises(OSError, match="bad disk"):
        client.import_session(file, id="copy")


def test_update_and_preview(session, model):
    session.update(model="scripted:other", instructions="Be kind.")
    preview = session.preview_request("hi")
    assert (preview.model, model.requests) == ("scripted:other", [])
    assert "Be kind." in preview.body_json


def test_list_get_and_delete(client):
    sessions = [client.session(metadata={"odd": str(number % 2)}) for number in range(4)]
    ids = [session.info().id for session in sessions]
    assert {state.id for state in client.list_sessions(metadata={"odd": "1"})} == {*ids[1::2]}
    sessions[0].call("hi")
    assert [state.id for state in client.list_sessions(status=pb.SESSION_STATUS_FINISHED)] == ids[
        :1
    ]
    client.delete_session(ids[0])
    for use in (client.get_session, client.delete_session, lambda _: sessions[0].call("hi")):
        with pytest.raises(sojourn.NotFoundError):
            use(ids[0])


@pytest.mark.parametrize("config", [{"agents": {"default": {"memory": "agent"}}}])
def test_memories(client, session, model):
    model.add(Call("remember", {"text": "Likes tea."}), "Noted.")
    session.call("I like tea")
    assert [memory.text for memory in client.memories("agent/default")] == ["Likes tea."]
    assert client.delete_memories(scope="agent/default") == 1
    assert list(client.memories()) == []
