"""Nothing that a client is sent is larger than 1 MiB."""

import pytest

from sojourn import v1 as pb
from sojourn_server.core import views
from sojourn_server.core.loops.state import Loop
from sojourn_server.core.state import State

MIB = 1024 * 1024


def published(**kind):
    event = pb.Event(seq=7, command_id="mine", **kind)
    before = event.SerializeToString()
    _, sent, size, _ = views.publish(event)
    assert size == sent.ByteSize() <= MIB
    assert event.SerializeToString() == before
    assert sent.command_id == "mine"
    return sent


def test_an_event_that_fits_is_sent_whole():
    sent = published(assistant_message={"text": "x" * (MIB - 100)})
    assert (len(sent.assistant_message.text), sent.whole_blob_id) == (MIB - 100, "")


@pytest.mark.parametrize("character", ["x", "天", "😀"])
def test_long_text_keeps_its_start_and_names_the_whole(character):
    sent = published(assistant_message={"text": character * 2 * MIB})
    assert sent.assistant_message.text.startswith(character * 100_000)
    assert sent.whole_blob_id == "event-7"


def test_many_calls_keep_their_ids():
    calls = [pb.ToolCall(id=f"call_7_{n}", arguments_json="x" * 4000) for n in range(1000)]
    sent = published(assistant_message={"tool_calls": calls})
    assert [call.id for call in sent.assistant_message.tool_calls] == [call.id for call in calls]


@pytest.mark.parametrize("denied", [["x" * 400_000], ["x" * 20] * 20_000], ids=["long", "many"])
def test_a_session_fits_whatever_its_loops_list(denied):
    spec = pb.LoopSpec(options=pb.TurnOptions(deny_tools=denied))
    state = State(loops={number: Loop(number, spec, spec.input, []) for number in (1, 2, 3)})
    view = views.session_view("mine", state, hibernated=True)
    assert (view.id, view.clipped, len(view.loops)) == ("mine", True, 3)
    assert view.ByteSize() <= MIB
