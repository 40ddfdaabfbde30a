"""Rewinding, editing and regenerating, as the model and a client see it."""

import contextlib
import io

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Block
from sojourn_server.core.context import past_calls
from sojourn_server.store.journal import Journal
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.harness import ServerProcess, model_config
from tests.history.support import file_of
from tests.sdk.support import until

PAY = Call("pay", {"order": 7})


@pytest.fixture
def ran():
    return []


@pytest.fixture
def config(ran, monkeypatch):
    def pay(order: int, context: sojourn.Context) -> str:
        ran.append((order, context.data, dict(context.secrets)))
        return f"Receipt {order}-{len(ran)}."

    def guard(text):
        return Block("no") if "forbidden" in text else None

    monkeypatch.setenv("BACKEND", "backend-secret")
    monkeypatch.setenv("BROWSER", "browser-secret")
    tools = {
        "pay": {"python": pay},
        "look": {"python": lambda page=0: "Seen. " * 200},
        "wire": {"python": pay, "review": "always"},
        "later": {"python": pay, "review": "always", "background": True},
    }
    default = {"tools": list(tools), "input_guards": [guard]}
    agents = {
        "default": default | {"subagents": ["clerk"], "handoffs": ["clerk"]},
        "clerk": {"tools": ["pay"], "instructions": "Be a clerk.", "description": "A clerk."},
    }
    scopes = ["chat", "configure", "review", "admin"]
    tokens = {
        "backend": {"token_env": "BACKEND", "scopes": scopes},
        "browser": {"token_env": "BROWSER"},
    }
    return {"tools": tools, "agents": agents, "tokens": tokens}


@pytest.fixture
def api():
    return "anthropic"


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
        assert not model.faults


@pytest.fixture
def server(model, config, api):
    with ScriptedServer(model, config, api=api) as server:
        yield server


@pytest.fixture
def client(server):
    with sojourn.Client(server.address, token="backend-secret") as client:
        yield client


@pytest.fixture
def session(client):
    return client.session()


def seen(model):
    return "\n".join(message.text for message in model.requests[-1].messages)


@contextlib.contextmanager
def refused(reason):
    with pytest.raises(sojourn.SojournError) as raised:
        yield
    assert raised.value.reason == reason


@pytest.mark.parametrize("api", ["anthropic", "openai-chat", "openai-responses"])
def test_regenerating_makes_the_same_request_and_refunds_nothing(session, model):
    model.add(Reply(reasoning="Hm.", calls=[PAY]), Reply("Paid.", reasoning="Done."))
    session.call("Pay.")
    session.call("Read it.", attachments=[pb.Attachment(name="a.txt", data=b"walrus")])
    first, spent = model.requests[-1], session.info().usage.input_tokens
    assert session.regenerate().turn == 3
    assert model.requests[-1].body == first.body
    assert session.info().usage.input_tokens > spent
    assert [turn.rewound for turn in session.turns()] == [False, True, False]


def test_an_edit_takes_later_turns_along_and_clients_can_tell(session, model):
    for text in ("One.", "Two.", "Three."):
        session.call(text)
    stream = session.stream_edit("Deux.", turn=2)
    assert "".join(stream) == "You said: Deux."
    assert seen(model) == "One.\nYou said: One.\nDeux."
    said = [entry.text for entry in session.transcript().present() if entry.role == "user"]
    assert said == ["One.", "Deux."]
    assert {hit.rewound for hit in session.search("Three")} == {True}
    assert {hit.rewound for hit in session.search("Deux")} == {False}
    with refused("TURN_REWOUND"):
        session.rewind(3)
    assert [session.rewind(), session.rewind()] == [4, 1]
    with refused("TURN_NOT_FOUND"):
        session.rewind()


def test_a_repeat_changes_nothing_and_a_refused_edit_rewinds_nothing(session):
    session.call("One.")
    assert session.edit("Un.", command_id="e") == session.edit("Un.", command_id="e")
    with refused("EMPTY_INPUT"):
        session.edit(" ")
    with refused("UNREADABLE_FILE"):
        session.edit("Read.", attachments=[pb.Attachment(name="a.txt", data=b"caf\xe9 noir")])
    assert [turn.rewound for turn in session.turns()] == [True, False]


@pytest.mark.parametrize("api", ["anthropic", "openai-chat", "openai-responses"])
def test_the_model_is_told_what_has_run_through_rewinds_and_compactions(session, model, ran):
    session.call("Hello.")
    model.add(Reply(reasoning="Hm.", calls=[PAY]), "Paid.")
    session.call("Pay.")
    for _ in range(3):
        session.regenerate()
        assert seen(model).count("Receipt 7-1.") == 1
    session.edit("Hi.", turn=1)
    assert seen(model).count("Receipt 7-1.") == 1
    for _ in range(2):
        session.call("More. " * 300)
        session.call("And more. " * 300)
        model.add("They talked.")
        session.compact()
        session.call("Well?")
        assert seen(model).count("Receipt 7-1.") == 1
    session.reset()
    session.call("Afresh.")
    session.regenerate()
    assert (seen(model), len(ran)) == ("Afresh.", 1)


def test_many_lookups_do_not_hide_a_payment_and_the_notice_is_bounded(session, model):
    model.add(PAY, Reply(calls=[Call("look", {"page": n}) for n in range(45)]), "Done.")
    session.call("Go.")
    session.edit("Again.")
    assert "Receipt 7-1." in seen(model)
    assert "look: 45" in seen(model)
    assert len(seen(model)) < past_calls.MAX_BYTES + 1000


def test_a_subagents_calls_are_told_also_in_a_fork(session, model):
    model.add(Call("clerk", {"task": "Settle it."}), PAY, "Settled.", "Done.")
    session.call("Go.")
    for each in (session.fork(), session):
        each.regenerate()
        assert "- pay of a subagent with" in seen(model)
        assert "Receipt" not in seen(model)


def test_open_work_ends_and_its_reviews_are_withdrawn(session, model, ran):
    model.add(Call("later", {"order": 1}), "Begun.", Call("wire", {"order": 2}))
    session.call("One.")
    session.call("Two.")
    session.cast("Three.")
    reviews = session.reviews()
    assert len(reviews) == 2
    assert session.edit("Nothing.", turn=1).text == "You said: Nothing."
    state = session.info()
    assert not (state.waits or state.background_calls or state.queued_turns or ran)
    assert [hit.rewound for hit in session.search('"turn was rewound"')] == [True]
    with refused("WAIT_NOT_PENDING"):
        session.approve(reviews[0])


def test_an_earlier_turns_background_outcome_is_not_lost(session, model):
    model.add(Call("later", {"order": 1}), "Begun.")
    session.call("One.")
    session.call("Two.")
    model.add("It is paid.")
    session.approve(*session.reviews())
    session.outcome()
    with refused("TURN_NOT_REWINDABLE"):
        session.regenerate()
    session.edit("Deux.", turn=2)
    assert seen(model).count("Receipt 1-1.") == 1


def test_a_reply_is_cut_and_its_steer_goes_too(session, model):
    model.add(Reply(["Once ", gate := Gate()]))
    session.cast("Tell.")
    gate.reached.wait()
    session.steer("Shorter.", after_step=True)
    session.regenerate()
    assert seen(model) == "Tell."


def test_a_rewind_of_a_queued_turn_leaves_the_active_one_alone(session, model):
    model.add(Reply(["Once ", gate := Gate(), "more."]))
    session.cast("Tell.")
    gate.reached.wait()
    session.cast("Typo.")
    turn = session.cast_edit("Fixed.")
    gate.open()
    session.wait(turn)
    assert seen(model) == "Tell.\nOnce more.\nFixed."


@pytest.mark.parametrize("turns_since", [0, 2])
def test_a_compaction_and_a_reset_are_undone(session, model, turns_since):
    session.call("One. " * 200)
    session.call("Two. " * 200)
    before = model.requests[-1].body
    model.add("Summary.")
    session.compact()
    for _ in range(turns_since):
        session.call("Later.")
        session.reset()
    session.regenerate(2)
    assert model.requests[-1].body == before


def test_the_last_turn_is_rewound_without_reading_the_rest(session, model, monkeypatch):
    for _ in range(20):
        session.call("Go on. " * 20)
    model.add("Summary.")
    session.compact()
    read, page = [], Journal.page

    async def counted(*args):
        read.extend(events := await page(*args))
        return events

    monkeypatch.setattr(Journal, "page", counted)
    session.rewind()
    assert {event.turn for event in read} <= {0, 20}
    assert len(read) < 12


def test_what_was_blocked_or_withdrawn_does_not_come_back(session, model):
    with pytest.raises(sojourn.TurnFailedError):
        session.call("forbidden")
    with refused("TURN_NOT_REWINDABLE"):
        session.regenerate()
    with pytest.raises(sojourn.TurnFailedError, match="blocked"):
        session.edit("still forbidden")
    model.add(Reply("Never", finish="refused"))
    with pytest.raises(sojourn.TurnFailedError):
        session.call("Unsafe.")
    with refused("TURN_NOT_REWINDABLE"):
        session.regenerate()
    session.call("Fine.")
    session.reset()
    session.regenerate()
    assert seen(model) == "Fine."


def test_a_retry_stands_for_the_turn_that_failed(session, model):
    model.add(Reply(status=401))
    with pytest.raises(sojourn.TurnFailedError):
        session.call("One.")
    model.add("Yes.")
    session.retry()
    session.regenerate()
    assert seen(model) == "One."
    assert [turn.rewound for turn in session.turns()] == [True, True, False]


def test_a_handoff_is_undone_unless_a_client_has_set_the_agent(session, model):
    for agent in ("default", "clerk"):
        model.add(Call("handoff", {"agent": "clerk", "reason": "money"}), "Clerk here.")
        session.call("Pay.")
        if agent == "clerk":
            session.update(server_tools=[])
        session.regenerate()
        assert session.info().agent.name == agent
    assert "pay" not in model.requests[-1].tools


def test_the_new_turn_keeps_its_restrictions_and_context(server, session, model, ran):
    session.call("Go.", allow_tools=["pay", "look"], deny_tools=["look"], context={"user": 1})
    with sojourn.Client(server.address, token="browser-secret") as browser:
        weak = browser.session(session.id)
        model.add(PAY, "Paid.")
        weak.edit(
            "Pay.", allow_tools=["pay", "look", "wire"], deny_tools=["later"], secrets={"k": "v"}
        )
        assert list(model.requests[-1].tools) == ["pay", "read_result"]
        assert ran == [(7, {"user": 1}, {"k": "v"})]
        with refused("MISSING_SCOPE"):
            weak.regenerate(context={"user": 2})
    session.regenerate(allow_tools=["wire"])
    assert list(model.requests[-1].tools) == ["wire", "read_result"]


def test_an_export_keeps_its_rewinds(client, session, model):
    model.add(PAY, "Paid.")
    session.call("Pay.")
    session.reset()
    session.edit("Other.")
    session.export(file := io.BytesIO())
    copy = client.import_session(io.BytesIO(file.getvalue()), id="copy")
    assert [turn.rewound for turn in copy.turns()] == [True, False]
    copy.regenerate()
    assert seen(model).count("Receipt 7-1.") == 1


FORGERIES = {
    "parts a call": lambda context, at: context.seqs.append(at["tool_finished"]),
    "never given": lambda context, at: context.seqs.append(at["turn_started"]),
    "was withdrawn": lambda context, at: context.seqs.append(at["withdrawn"]),
    "no user's": lambda context, at: context.unseen.add(seq=at["tool_finished"]),
    "does not follow": lambda context, at: context.seqs.append(10**6),
}


def test_an_import_checks_what_a_rewind_restores(client, session, model):
    model.add(PAY, "Paid.", Reply("Never", finish="refused"))
    session.call("Pay.")
    with pytest.raises(sojourn.TurnFailedError):
        session.call("Unsafe.")
    session.rewind(1)
    for complaint, forge in FORGERIES.items():
        events = list(session.events())
        at = {event.WhichOneof("kind"): event.seq for event in events}
        at["withdrawn"] = events[at["content_withdrawn"] - 1].content_withdrawn.seqs[0]
        forge(events[-1].turns_rewound.context, at)
        with pytest.raises(sojourn.SojournError, match=complaint):
            client.import_session(io.BytesIO(file_of(events)))


SLOW = """
import pathlib, threading

def pay(order: int):
    with pathlib.Path(__file__).with_name("ran").open("a") as file:
        file.write("x")
    threading.Event().wait()
"""


def test_a_call_in_doubt_needs_a_review_after_a_rewind_and_a_kill(tmp_path, model):
    (tmp_path / "slow.py").write_text(SLOW)
    tools = 'tools = ["pay"]\n[tools.pay]\npython = "slow:pay"\n'
    config = model_config(model) + tools
    with ServerProcess(tmp_path, config) as server, sojourn.Client(server.address) as client:
        model.add(PAY, PAY)
        (session := client.session()).cast("Pay.")
        until(lambda: (tmp_path / "ran").exists() and (tmp_path / "ran").read_text())
        session.rewind()
        server.kill()
        server.start()
        (wait,) = session.call("Pay.").waits
    assert "may already have taken effect" in wait.reason
    assert "may have taken effect" in seen(model)
    assert (tmp_path / "ran").read_text() == "x"
