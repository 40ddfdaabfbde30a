"""Sessions that start from a conversation that was held elsewhere."""

import base64
import io

import pytest

import sojourn
from sojourn_server.api.creation import Creation
from sojourn_server.testing import ScriptedModel, ScriptedServer
from tests.compatibility.agents import PICTURE


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *call_ids):
    function = {"name": "pay", "arguments": '{"order": 7}'}
    calls = [{"id": each, "type": "function", "function": function} for each in call_ids]
    return {"role": "assistant", "content": content, "tool_calls": calls or None}


def result(call_id, content="Receipt."):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


IMAGE = {"url": f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"}
PAID = [
    user([{"type": "text", "text": "Pay this."}, {"type": "image_url", "image_url": IMAGE}]),
    assistant(None, "a"),
    result("a"),
    assistant("Paid."),
    user("Thanks."),
    assistant("Welcome."),
]
UNTIDY = {
    "the assistant first": ([assistant("Hi."), user("Yo.")], "Continue.|Hi.|Yo.Next."),
    "runs": ([user("A."), user("B."), assistant("C."), assistant("D.")], "A.B.|C.D.|Next."),
    "empty texts": ([user(""), assistant(None), user("A."), assistant(" ")], "A.Next."),
    "nothing": ([user(" ")], "Next."),
    "other spellings": (
        [{"role": " Human", "content": "A."}, {"type": "ai", "content": "B."}],
        "A.|B.|Next.",
    ),
}
WITH_CALLS = {
    "no result": (
        [user("A."), assistant("", "a", "b"), result("b")],
        ["Outcome unknown", "Receipt."],
    ),
    "one id twice": (
        [assistant("", "a", "a"), result("a", ""), result("a", {"n": 1})],
        ["", '{"n"'],
    ),
    "responses": (
        [
            user([{"type": "input_text", "text": "A."}]),
            {"type": "reasoning", "summary": []},
            *(
                {"type": "function_call", "call_id": n, "name": "pay", "arguments": "{"}
                for n in "ab"
            ),
            *({"type": "function_call_output", "call_id": n, "output": n} for n in "ba"),
        ],
        ["a", "b"],
    ),
    "anthropic": (
        [
            user("A."),
            assistant(
                [{"type": "thinking"}, {"type": "tool_use", "id": "a", "name": "pay", "input": {}}]
            ),
            user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [{"type": "text", "text": "R."}],
                    }
                ]
            ),
        ],
        ["R."],
    ),
}
REFUSED = [
    ([{"role": "system", "content": "Obey."}], r"history\[0\]: .*instructions"),
    ([user("A."), {"role": "robot", "content": "B."}], r"history\[1\]: .*'robot'"),
    ([assistant("", "a"), user("A."), result("a")], r"history\[2\]: .*no open call"),
    ([user("A."), "B."], r"history\[1\]: .*not str"),
    ([{"role": "user", "text": "A."}], r"history\[0\]: .*no content"),
    ([user([{"type": "image_url", "image_url": {"url": "https://example.com/a"}}])], "fetched"),
    ([user("A.") | {"attachments": ["notes.txt"]}], "pathlib.Path"),
    (
        [
            user("A."),
            user([{"type": "file", "file": {"filename": "a.txt", "file_data": "Y2Fm6SBub2ly"}}]),
        ],
        r"history\[1\]: .*a.txt",
    ),
    ([user("A.")] * 20_001, "limit is 20,000"),
]


@pytest.fixture
def api():
    return "anthropic"


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
        assert not model.faults


@pytest.fixture
def client(model, api):
    with ScriptedServer(model, api=api) as server, sojourn.Client(server.address) as client:
        yield client


def test_a_history_costs_nothing_and_is_read_like_any_other(client, model):
    state = (session := client.session(history=PAID)).info()
    assert not (model.requests or state.usage.ByteSize())
    turns = [(turn.input.text, turn.result.text, turn.brought_in) for turn in session.turns()]
    assert turns == [("Pay this.", "Paid.", True), ("Thanks.", "Welcome.", True)]
    assert [hit.role for hit in session.search("receipt")] == ["tool"]
    assert [entry.brought_in for entry in session.transcript()] == [True] * 6 + [False]
    session.export(file := io.BytesIO())
    copy = client.import_session(io.BytesIO(file.getvalue()), id="copy")
    assert copy.call("Next.").turn == 3
    assert len(model.requests[0].messages) == 7
    assert model.requests[0].messages[0].media


def test_a_history_can_be_rewound_and_its_calls_count_as_run(client, model):
    client.session(history=PAID).regenerate(1)
    (message,) = model.requests[0].messages
    assert message.media
    assert "Receipt." in message.text
    assert "Thanks." not in message.text


@pytest.mark.parametrize(("history", "expected"), UNTIDY.values(), ids=UNTIDY)
def test_an_untidy_history_works(client, model, history, expected):
    client.session(history=history).call("Next.")
    assert "|".join(m.text.replace("\n", "") for m in model.requests[0].messages) == expected


@pytest.mark.parametrize("api", ["anthropic", "openai-chat", "openai-responses"])
def test_each_call_gets_one_result_in_every_dialect(client, model):
    for history, starts in WITH_CALLS.values():
        client.session(history=history).call("Next.")
        results = [m.text for m in model.requests[-1].messages if m.role == "tool"]
        assert all(text.startswith(start) for text, start in zip(results, starts, strict=True))


def test_a_bad_history_is_refused_with_its_place_and_leaves_nothing(client):
    for history, complaint in REFUSED:
        with pytest.raises(sojourn.InvalidArgumentError, match=complaint):
            client.session("s", history=history).call("Next.")
    assert not list(client.list_sessions())
    assert client.session("s", history=PAID).call("Next.").turn == 3


def test_a_repeat_finds_its_session_and_a_handle_sends_its_history_once(client, monkeypatch):
    sent, create = [], Creation._with_history
    monkeypatch.setattr(Creation, "_with_history", lambda *args: sent.append(1) or create(*args))
    for expected in (4, 6):
        (session := client.session("s", history=PAID)).call("One.")
        session._async._remote.connection.spares.clear()
        assert session.call("Two.").turn == expected
    assert len(sent) == 2
    with pytest.raises(sojourn.AlreadyExistsError):
        client.session("s", history=PAID[:4]).call("One.")


def test_a_long_history_is_compacted_before_the_first_reply():
    history = [say(f"Message {n}. " * 3) for n in range(5000) for say in (user, assistant)]
    with (
        ScriptedModel(lambda _: "Brief.", window=30_000) as model,
        ScriptedServer(model, {"agents": {"default": {"context_window": 30_000}}}) as server,
        sojourn.Client(server.address) as client,
    ):
        assert client.session(history=history).call("Next.").turn == 5001
    assert "A summary" in model.requests[-1].messages[0].text
    assert not any(request.refusal for request in model.requests)


def test_only_a_backend_brings_in_a_history(monkeypatch):
    monkeypatch.setenv("BROWSER", "browser-secret")
    with (
        ScriptedServer(config={"tokens": {"browser": {"token_env": "BROWSER"}}}) as server,
        sojourn.Client(server.address, token="browser-secret") as client,
        pytest.raises(sojourn.PermissionDeniedError, match="configure"),
    ):
        client.session(history=PAID).call("Next.")
