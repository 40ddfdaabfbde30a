"""A reply's text is the answer alone."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server.models.output import Output
from sojourn_server.testing import Call, Reply
from tests.models.support import Recorder, answered, prompt, sse

THOUGHTS = [
    ("<think>\nA < b.\n</think>\n\nYes.", "A < b.", "Yes."),
    ('\n<thought>Hm</thought>{"a": 1}', "Hm", '{"a": 1}'),
    ("[THINK]Hm[/THINK]Yes.", "Hm", "Yes."),
    ("<think>\n\n</think>\n\nYes.", "", "Yes."),
    ("<think>Never closed </thi", "Never closed </thi", ""),
    ("Only the end.\n</think>\n\nYes.", "Only the end.", "Yes."),
    ("Only the end</think>Yes.", "Only the end", "Yes."),
    ("<think>Hm</think>Close it with </think>.", "Hm", "Close it with </think>."),
]
ANSWERS = [
    "Models write <think>this</think> first.",
    "It ends with </think> and a blank line.",
    "Strip `</think>` first.",
    "```\nx\n</think>\n```",
    '{"tag": "a</think>"}',
    "<think> tags hold reasoning.",
    "<think> and </think> wrap the reasoning.",
    "<thin",
    "  <b>Bold</b>",
    "[1, 2]",
]


@pytest.mark.parametrize(("written", "thought", "answer"), THOUGHTS + [(a, "", a) for a in ANSWERS])
def test_inline_reasoning_is_found_however_it_is_split(written, thought, answer):
    for size in range(1, len(written) + 1):
        output = Output(sink := Recorder())
        for start in range(0, len(written), size):
            output.text.append(written[start : start + size])
            output.flush()
        message = output.finish(pb.FINISH_REASON_STOP)
        assert (message.reasoning, message.text) == (sink.reasoning, sink.text) == (thought, answer)
        assert output.inline_reasoning + answer == written


def test_tagged_reasoning_never_streams_as_text():
    output = Output(sink := Recorder())
    for character in "<think>Hm</think>":
        output.text.append(character)
        output.flush()
    assert (sink.text, sink.reasoning, sink.restarts) == ("", "Hm", 0)


async def test_inline_reasoning_returns_only_to_its_model(ask, connect, api):
    reply = await ask(Reply("<think>Hm</think>Looking.", calls=[Call("a")]), api)
    assert (reply.reasoning, reply.text) == ("Hm", "Looking.")
    for name, returned in (("p:m", True), ("q:m", False)):
        sent = connect(api).render(prompt("Hello", *answered(reply), model=name))
        assert (b"<think>Hm</think>" in sent, b"Looking." in sent) == (returned, True)


@pytest.mark.parametrize("announced", [True, False])
async def test_commentary_is_reasoning_and_goes_back(ask, connect, announced):
    events = []
    for index, (phase, text) in enumerate([("commentary", "I will look."), ("final_answer", "4")]):
        item, at = {"type": "message", "phase": phase}, {"output_index": index}
        opening = item if announced else {"type": "message"}
        events.append({"type": "response.output_item.added", "item": opening} | at)
        events.append({"type": "response.output_text.delta", "delta": text} | at)
        events.append({"type": "response.output_item.done", "item": item} | at)
    reply = await ask(sse(*events, {"type": "response.completed"}), "openai-responses")
    assert (reply.reasoning, reply.text) == ("I will look.", "4")
    sent = json.loads(connect("openai-responses").render(prompt("Hello", reply)))["input"][1:3]
    assert [(item["phase"], item["content"]) for item in sent] == [
        ("commentary", "I will look."),
        ("final_answer", "4"),
    ]


async def test_separate_parts_are_kept_apart(ask):
    thought = {"type": "response.reasoning_summary_text.delta", "output_index": 0}
    text = {"type": "response.output_text.delta"}
    events = [thought | {"delta": word, "summary_index": i} for i, word in enumerate("AB")]
    events += [text | {"delta": word, "output_index": i} for i, word in enumerate("CD", 1)]
    reply = await ask(sse(*events, {"type": "response.completed"}), "openai-responses")
    assert (reply.reasoning, reply.text) == ("A\n\nB", "C\n\nD")


async def test_a_sentence_that_a_citation_splits_is_joined(ask):
    cited = {"citations": [{"document_title": "Atlas", "cited_text": "Oslo"}]}
    parts = [{"text": "Well."}, {"text": "It is "}, {"text": "Oslo"} | cited, {"text": "."}]
    body = {"content": [{"type": "text"} | part for part in parts], "stop_reason": "end_turn"}
    reply = await ask([json.dumps(body).encode()], "anthropic")
    assert reply.text == "Well.\n\nIt is Oslo."
    assert list(reply.sources) == [pb.Source(title="Atlas", quote="Oslo", start=13, end=17)]
