"""What counts as a difference, and what does not."""

import pytest

from sojourn_server import Block, Review
from sojourn_server.providers import Fail
from sojourn_server.testing import Call, ReplayError, Reply, ScriptedModel, replay, replay_async
from tests.harness import model_config
from tests.manual.pages import blocks
from tests.replay.support import Shop, details, record, replayed, scripted, statuses

LOOK, REFUND = Call("look", {"order": "A"}), Call("refund", {"order": "A"})
SCRIPT = [LOOK, REFUND, "Refunded."]
VERDICT = {"type": "object", "properties": {"ok": {"type": "boolean"}, "why": {"type": "string"}}}


@pytest.fixture(scope="module")
def refunded():
    return record(SCRIPT, Shop().config(instructions="Be generous."), "Refund A.")


def test_the_present_instructions_are_sent_and_other_words_are_no_difference(refunded):
    shop = Shop()
    config = shop.config(instructions="Be brief.") | {
        "prices": {"scripted": {"input": 1, "output": 2}}
    }
    report, requests = replayed(refunded, [LOOK, REFUND, "Done."], config)
    assert report.passed and shop.runs == []
    assert {request.instructions for request in requests} == {"Be brief."}
    assert [each.results[-1].text for each in requests[1:]] == [
        "A is at stop 1.",
        "Refunded 5 on A.",
    ]
    assert "  was      Refunded.\n  now      Done.\n  cost " in str(report)
    assert report.turns[0].replayed.usage.cost_nanos > 0 and "($0.0" in report.summary


def test_a_call_that_was_not_recorded_gets_no_result(refunded):
    shop = Shop()
    script = [LOOK, Call("refund", {"order": "A", "amount": 500}), "Sorry."]
    report, requests = replayed(refunded, script, shop.config())
    assert details(report) == [
        'not made: refund {"order":"A"}',
        'not recorded: refund {"order": "A", "amount": 500}',
    ]
    assert "the recording has no result" in requests[2].results[-1].text
    assert not report and shop.runs == []


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ([LOOK, Call("refund", {"amount": 5.0, "order": "A"}), "."], []),
        ([Reply(calls=[REFUND, LOOK]), "."], []),
        ([LOOK, REFUND, REFUND, "."], ["not recorded: refund"]),
        ([REFUND, LOOK, "."], ["came before refund"]),
        (["No."], ["not made: look", "not made: refund"]),
        ([LOOK, REFUND, Reply("Re", finish="length")], ["completed -> cut by the output limit"]),
    ],
)
def test_calls_and_outcomes_are_compared_by_meaning(refunded, script, found):
    report, _ = replayed(refunded, script, Shop().config())
    assert len(details(report)) == len(found), report
    assert all(map(str.__contains__, details(report), found)), report


@pytest.mark.parametrize(
    ("config", "found"),
    [
        ({"refund": {"review": "always"}}, "without a review, and is now held for a review"),
        ({"refund": {"background": True}}, "now runs in the background"),
        ({"tools": ["look"]}, "is now refused: There is no tool 'refund'"),
        (
            {"tool_guards": [lambda name, _: name == "look" or Block("no")]},
            "a guard blocked it: no",
        ),
        ({"input_guards": [lambda _: Review("why?")]}, "the message now needs a review"),
        ({"output_guards": [lambda _: Block("rude")]}, "completed -> failed (GUARD_BLOCKED)"),
    ],
)
def test_the_present_checks_apply_to_the_same_calls(refunded, config, found):
    report, _ = replayed(refunded, SCRIPT, Shop().config(**config))
    (detail,) = details(report)
    assert found in detail


def test_a_guard_that_has_gone_is_not_hidden_by_its_recorded_refusal():
    shop = Shop()
    recording = record([REFUND, "No."], shop.config(tool_guards=[lambda _, __: Block("no")]))
    report, _ = replayed(recording, [REFUND, "No."], shop.config())
    assert details(report) == [
        'refund {"order":"A"} was refused, and is now allowed without a review'
    ]
    assert shop.runs == []


def test_an_ignored_argument_may_differ_and_is_still_shown(refunded):
    script = [Call("look", {"order": "a"}), REFUND, "."]
    report, requests = replayed(refunded, script, Shop().config(), ignore=["look.order"])
    assert report.passed and requests[1].results[0].text == "A is at stop 1."
    assert 'Taken as the same: look {"order": "A"} and look {"order": "a"}' in str(report)


@pytest.mark.parametrize(("place", "meant"), [("lok.order", "look"), ("look.ordr", "order")])
def test_a_typo_in_what_to_ignore_is_refused(refunded, place, meant):
    with pytest.raises(ReplayError, match=f"cannot ignore '{place}'.*did you mean '{meant}'"):
        replayed(refunded, [], Shop().config(), ignore=[place])


def test_a_typed_answer_is_an_outcome():
    config = {"agents": {"default": {"output_schema": VERDICT}}}
    recording = record(['{"ok": true, "why": "fine"}'], config)
    assert replayed(recording, ['{"why":"fine","ok":true}'], config)[0]
    reworded, turned = '{"ok": true, "why": "good"}', '{"ok": false, "why": "fine"}'
    assert "the typed answer" in details(replayed(recording, [reworded], config)[0])[0]
    assert replayed(recording, [reworded], config, ignore=["output.why"])[0]
    assert not replayed(recording, [turned], config, ignore=["output.why"])[0]


def test_a_provider_that_fails_as_it_did_then_is_no_pass():
    recording = record([Reply(status=401)], {})
    report, _ = replayed(recording, [Reply(status=401)], allow_skips=True)
    assert statuses(report) == ["error"] and "BAD_API_KEY" in str(report) and not report
    assert details(replayed(recording, ["Hi."])[0]) == ["failed (BAD_API_KEY) -> completed"]


def test_an_agent_that_is_gone_is_an_error(refunded):
    report, requests = replayed(refunded, [], {"agents": {"other": {}}})
    assert statuses(report) == ["error"] and "'default'" in str(report) and not requests


def test_a_turn_that_differs_does_not_derail_the_next():
    recording = record(["One.", "Two.", "Three."], Shop().config(), "1", "2", "3")
    report, requests = replayed(recording, [LOOK, "Un.", "Deux.", "Trois."], Shop().config())
    assert statuses(report) == ["differs", "same", "same"]
    assert [each.text for each in requests[-1].messages] == ["1", "One.", "2", "Two.", "3"]
    report, _ = replayed(recording, None, turns=[1, 3], jobs=4)
    assert [(t.number, t.replayed.text) for t in report.turns] == [
        (1, "You said: 1"),
        (3, "You said: 3"),
    ]


def _asserting(turn):
    assert "sorry" in turn.replayed.text, "no apology"


@pytest.mark.parametrize(
    ("judge", "status", "shown"),
    [
        (lambda turn: turn.recorded.calls[1].arguments["order"] == "A", "same", "judge    passed"),
        (lambda turn: False, "differs", "judge    failed"),
        (lambda turn: Fail(f"about {turn.message}"), "differs", "about Refund A."),
        (_asserting, "differs", "no apology"),
        (lambda turn: None, "error", "it returned None"),
        (lambda turn: 1 / 0, "error", "ZeroDivisionError"),
    ],
)
def test_a_function_judges(refunded, judge, status, shown):
    report, _ = replayed(refunded, SCRIPT, Shop().config(), judge=judge)
    assert statuses(report) == [status] and shown in str(report)


@pytest.mark.parametrize(
    ("verdict", "status"),
    [
        (['{"reason": "Polite.", "passed": true}'], "same"),
        (['{"reason": "Curt.", "passed": false}'], "differs"),
        (["Looks fine.", "Really."], "error"),
    ],
)
def test_a_model_judges(refunded, verdict, status):
    options = {"judge_model": "scripted:judge", "criteria": "It is polite."}
    report, requests = replayed(
        refunded, [LOOK, REFUND, "Ok.", *verdict], Shop().config(), **options
    )
    assert statuses(report) == [status] and report.judge_usage.input_tokens
    asked = requests[3]
    assert asked.model == "judge" and "It is polite." in asked.instructions
    assert all(text in asked.text for text in ("Refund A.", '"Refunded."', '"Ok."', "stop 1"))


def test_a_conversation_goes_to_no_provider_that_it_was_kept_from():
    recording = record(["Hi."], {}, providers=["scripted"])
    with ScriptedModel() as other:
        config = {"providers": {"other": other.provider()}}
        for option in ("judge_model", "model"):
            report, _ = replayed(recording, None, config, **{option: "other:model"})
            assert statuses(report) == ["error"] and "provider" in report.turns[0].error
    assert other.requests == []


def test_another_model_is_tried_on_every_agent_and_turn():
    config = {"agents": {"support": {}}}
    recording = record(["Hi."], config, agent="support", model="scripted:chosen")
    report, (request,) = replayed(recording, None, config, model="scripted:newer")
    assert request.model == "newer"
    assert "The model was scripted:chosen, and is now scripted:newer." in str(report)


def test_no_fallback_passes_in_the_place_of_a_model_that_fails():
    def script(request):
        return "Hi." if request.model == "model" else Reply(status=404, error="No such model.")

    agent = {"model": "scripted:misspelt", "fallback_models": ["scripted:model"]}
    report, _ = replayed(record(["Hi."], {}), script, {"agents": {"default": agent}})
    assert statuses(report) == ["error"] and "misspelt" in report.turns[0].error


def test_the_report_says_what_of_the_config_a_clients_choice_hides():
    recording = record(["Hi."], {}, instructions="Be rude.", model="scripted:chosen")
    assert "config's: instructions, model." in str(replayed(recording, None)[0])
    assert "config's: instructions." in str(replayed(recording, None, model="scripted:new")[0])


@pytest.mark.parametrize("option", ["model", "judge", "judge_model", "criteria", "tenant"])
def test_an_empty_option_is_not_taken_for_none(refunded, option):
    with pytest.raises(ReplayError, match=f"{option} is empty"):
        replayed(refunded, None, **{option: ""})


def test_a_missing_config_does_not_pass_on_the_demo_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="is this the right config"):
        replay(record(["Hi."], {}))


def test_no_text_can_pose_as_a_line_of_the_report():
    recording = record(["Hi."], {}, "\x1b[2J\nsame")
    report, _ = replayed(recording, ["\x1b[2J\u202e\nTurns: 9 the same."])
    lines = str(report).split("\n")
    assert all(line.isprintable() for line in lines)
    assert [line for line in lines if line.startswith("Turns")] == [report.summary]


async def test_a_test_fails_with_the_report_unless_it_asks_not_to(refunded):
    with ScriptedModel() as model:
        config = scripted(model, Shop().config())
        with pytest.raises(AssertionError, match=r"differs  chat turn 1: Refund A\.\n  calls "):
            await replay_async(refunded, config=config)
        with pytest.raises(ReplayError, match="await replay_async"):
            replay(refunded, config=config)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"turns": [2]}, "no recording has a turn 2"),
        ({"ignore": ["look."]}, "write TOOL or TOOL.ARGUMENT"),
        ({"criteria": "Polite."}, "name one"),
        ({"judge_model": "nobody"}, "PROVIDER:MODEL"),
        ({"judge": "no_such_module:judge"}, "cannot import"),
        ({"judge": lambda: True}, "must take the turn"),
        ({"jobs": 0}, "from 1 to 64"),
        ({"workers": {"shop": [Shop().look]}}, "no section of workers named 'shop'"),
    ],
)
def test_a_bad_option_is_named_before_any_model_is_asked(refunded, options, problem):
    with ScriptedModel() as model, pytest.raises(ReplayError, match=problem):
        replay(refunded, config=scripted(model), **options)
    assert model.requests == []


def test_a_damaged_recording_is_refused(refunded):
    for data, problem in (
        (b"", "ends too soon"),
        (b"x" * 99, "not a Sojourn export"),
        (refunded[:-40], "ends too soon"),
        (refunded.replace(b"Refund A.", b"Refund B."), "checksum"),
    ):
        with pytest.raises(ReplayError, match=problem):
            replay(data, config={})
    with pytest.raises(ReplayError, match="no recording"):
        replay(config={})


def test_the_manuals_judge_and_test_run_as_printed(tmp_path, monkeypatch):
    judging, testing = blocks("docs/replay.md", "python")
    exec(judging, names := {})
    recording = record(["It ships on Monday."], {})
    report, _ = replayed(recording, ["I guarantee it."], judge=names["promises_nothing"])
    assert details(report) == ["it makes a promise"]

    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "chat.sojourn").write_bytes(recording)
    exec(testing, names)
    with ScriptedModel(["On Monday.", LOOK, "Soon."]) as model:
        (tmp_path / "searching.py").write_text('def search(query: str) -> str:\n    """Finds."""')
        tool = 'tools = ["search"]\n[tools.search]\npython = "searching:search"'
        (tmp_path / "sojourn.toml").write_text(model_config(model) + tool)
        names["test_past_conversations"](path)
        with pytest.raises(AssertionError, match="not recorded: look"):
            names["test_past_conversations"](path)
