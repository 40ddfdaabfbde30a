"""Whatever a real recording holds is replayed, or is reported as skipped."""

import gzip
import random
from pathlib import Path

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Context, Review
from sojourn_server.replay import run
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.compatibility import agents
from tests.replay.support import (
    Shop,
    bodies,
    details,
    exported,
    record,
    replayed,
    scripted,
    serving,
    statuses,
)

LOOK, REFUND = Call("look", {"order": "A"}), Call("refund", {"order": "A"})
FIXTURES = Path(agents.__file__).with_name("fixtures")


def same_again(recording, script, config, then, **options):
    """The same replies under the same config must lead to the same requests."""
    report, requests = replayed(recording, script, config, **options)
    assert report.passed, report
    assert bodies(requests) == bodies(then)
    return report


@pytest.mark.parametrize("seed", range(4))
def test_each_request_is_the_recorded_one_whatever_came_before(seed):
    rng, shop, script = random.Random(seed), Shop(), []
    files = [
        pb.Attachment(data=agents.PICTURE, media_type="image/png"),
        pb.Attachment(data="é,1".encode("cp1252"), media_type="text/csv; charset=windows-1252"),
    ]
    config = shop.config(instructions="Be brief.", tools=["look", "refund", "report", "chart"])
    config["tools"] |= {name: {"python": getattr(agents, name)} for name in ("report", "chart")}
    calls = [LOOK, LOOK, REFUND, Call("report"), Call("chart"), Call("look", {}), Call("nothing")]
    with serving([], config) as (client, model):
        session = client.session(history=[{"role": "user", "content": "Earlier."}])
        sent = []
        for number in range(10):
            moves = ["say", "say", "edit", "regenerate", "compact", "reset"] if number else ["say"]
            if (move := rng.choice(moves)) in ("compact", "reset"):
                model.add("A summary.")
                session.reset(summarize=True) if move == "reset" else session.compact()
            replies = [Reply(calls=rng.sample(calls, 3)) for _ in range(rng.randrange(3))]
            model.add(*(replies := [*replies, f"Answer {number}."]))
            script, before = script + replies, len(model.requests)
            if move == "regenerate":
                session.regenerate()
            else:
                say = session.edit if move == "edit" else session.call
                say(f"Message {number}.", attachments=rng.sample(files, rng.randrange(3)))
            sent += model.requests[before:]
        recording, runs = exported(session), list(shop.runs)
    assert len(same_again(recording, script, config, sent).turns) == 10
    assert shop.runs == runs


def test_a_steer_comes_at_the_same_point():
    gate, late, config = Gate(), Gate(), Shop().config()
    script = [LOOK, Reply(["", gate]), Reply(["Done.", late]), "Both done."]
    with serving(script, config) as (client, model):
        session = client.session()
        turn = session.cast("Refund A.")
        gate.reached.wait()
        session.steer("No, wait.")
        late.reached.wait()
        session.steer("And B.", after_step=True)
        late.open()
        session.wait(turn)
        recording = exported(session)
    then = [model.requests[index] for index in (0, 2, 3)]
    report = same_again(recording, [LOOK, "Done.", "Both done."], config, then)
    assert [turn.replayed.text for turn in report.turns] == ["Both done."]


def test_a_cancelled_turn_is_replayed_as_far_as_it_went():
    first, second, config = Gate(), Gate(), Shop().config()
    with serving([LOOK, Reply(hold=first), Reply(hold=second)], config) as (client, _):
        session = client.session()
        for gate in (first, second):
            session.cast("Look.")
            gate.reached.wait()
            session.cancel()
        recording = exported(session)
    report, requests = replayed(recording, [LOOK], config)
    assert statuses(report) == ["same", "skipped"] and len(requests) == 1
    assert "ended before the model replied" in str(report)
    assert not report.passed and not report.failed
    assert replayed(recording, [LOOK], config, allow_skips=True)[0].passed
    assert not replayed(recording, [], config, allow_skips=True, turns=[2])[0].passed
    assert statuses(replayed(recording, [REFUND], config)[0])[0] == "differs"


def test_reviews_end_as_they_did_and_one_that_has_gone_is_a_difference():
    config, script = Shop().config({"review": "always"}), [REFUND, "1", REFUND, "2", REFUND]
    with serving(script, config) as (client, model):
        session = client.session()
        session.approve(session.call("One.").waits[0].id, arguments={"order": "B"})
        session.wait(1)
        session.deny(session.call("Two.").waits[0].id, comment="Not again.")
        session.wait(2)
        session.call("Three.")
        recording = exported(session)
    report = same_again(recording, script, config, model.requests)
    assert report.turns[2].recorded.outcome == "unfinished"
    assert report.turns[2].recorded.usage.input_tokens == model.requests[-1].tokens
    found = details(replayed(recording, script, Shop().config())[0])
    assert len(found) == 3 and all("held for a review, and is now allowed" in d for d in found)


def test_a_denied_message_and_a_denied_reply_are_denied_again():
    def doubt(text):
        return Review("why?") if "doubtful" in text else None

    config = {"agents": {"default": {"input_guards": [doubt], "output_guards": [doubt]}}}
    with serving(["It is doubtful."], config) as (client, model):
        session = client.session()
        for message in ("Something doubtful.", "Well?"):
            session.deny(session.call(message).waits[0].id)
        recording = exported(session)
    report = same_again(recording, ["It is doubtful."], config, model.requests)
    assert {turn.replayed.outcome for turn in report.turns} == {"failed (GUARD_BLOCKED)"}


@pytest.mark.parametrize("guards", [[], [lambda _: None]])
def test_a_question_gets_its_answer_however_it_is_worded(guards):
    config = {"agents": {"default": {"tools": ["ask_user"], "input_guards": guards}}}
    script = [Call("ask_user", {"question": "Which size?"}), "Large it is."]
    with serving(script, config) as (client, model):
        session = client.session()
        session.answer(session.call("A shirt.").waits[0].id, "large")
        session.wait(1)
        recording = exported(session)
    same_again(recording, script, config, model.requests)
    assert replayed(recording, [Call("ask_user", {"question": "Size?"}), "."], config)[0].passed


def test_a_background_calls_outcome_is_a_turn_too():
    shop = Shop()
    config = shop.config({"background": True, "review": "always"})
    script = [REFUND, "I have asked.", LOOK, "It is paid.", "You are welcome."]
    with serving(script, config) as (client, model):
        session = client.session()
        session.call("Refund A.")
        session.approve(session.info().waits[0].id)
        session.outcome()
        session.call("Thanks.")
        recording, runs = exported(session), list(shop.runs)
    assert len(same_again(recording, script, config, model.requests).turns) == 3
    report, _ = replayed(recording, ["No.", "You are welcome."], config)
    assert statuses(report) == ["differs", "differs", "same"] and shop.runs == runs


def test_a_subagent_is_answered_from_the_recording_and_can_be_replayed_itself():
    config = Shop().config(subagents=["clerk"], handoffs=["clerk"])
    config["agents"]["clerk"] = {"tools": ["look"], "instructions": "You are a clerk."}
    task, hand = Call("clerk", {"task": "Find A."}), Call("handoff", {"agent": "clerk"})
    with serving([task, LOOK, "At 1.", hand, "Hello.", "Bye."], config) as (client, model):
        session = client.session()
        session.call("Where is A?")
        session.call("Thanks.")
        (child,) = client.list_sessions(parent=session.id)
        parent, child = exported(session), exported(client.session(child.id))
    then = model.requests
    same_again(parent, [task, hand, "Hello.", "Bye."], config, [then[0], *then[3:]])
    same_again(child, [LOOK, "At 1."], config, then[1:3])
    assert then[-1].instructions == "You are a clerk."


def test_what_the_client_chose_stays():
    located, seen = [], []

    def locate() -> str:
        """Finds the user."""
        located.append(1)
        return "At home."

    def account(context: Context):
        seen.append((dict(context.metadata), context.owner, context.data, dict(context.secrets)))

    config = Shop().config({"secrets": ["key"]}, context=[account])
    script = [Reply(calls=[Call("locate"), REFUND]), "3"]
    with serving(script, config) as (client, model):
        session = client.session(
            tools=[locate], server_tools=["refund"], metadata={"plan": "pro"}, owner="ann"
        )
        options = {
            "context": {"page": 7},
            "output": {"type": "integer"},
            "extra_instructions": "Count.",
        }
        session.call("Where am I?", secrets={"key": "a-stand-in"}, temperature=0.5, **options)
        recording = exported(session)
    seen.clear()
    report, requests = replayed(recording, script, config, secrets={"other": "given-again"})
    assert report.passed and located == [1] and bodies(requests) == bodies(model.requests)
    assert requests[0].body == model.requests[0].body
    assert seen == [({"plan": "pro"}, "ann", {"page": 7}, {"other": "given-again"})] * 2


def test_a_clients_overrides_stay_and_all_else_is_the_present_configs():
    then = {"agents": {"default": {"instructions": "Old.", "temperature": 0.1, "top_p": 0.1}}}
    with serving(None, then) as (client, _):
        session = client.session(temperature=0.5, model="scripted:chosen", pin=True)
        session.call("One.")
        session.update(instructions="Mine.")
        session.call("Two.")
        recording = exported(session)
    now = {"agents": {"default": {"instructions": "New.", "temperature": 0.9, "top_p": 0.9}}}
    report, requests = replayed(recording, None, now)
    assert report.passed
    assert [
        (r.instructions, r.model, r.body["temperature"], r.body["top_p"]) for r in requests
    ] == [
        ("New.", "chosen", 0.5, 0.9),
        ("Mine.", "chosen", 0.5, 0.9),
    ]


def test_a_subagents_turn_that_used_a_background_tool_is_skipped():
    config = Shop().config({"background": True}, subagents=["clerk"])
    config["agents"]["clerk"] = {"tools": ["refund"]}
    with serving([Call("clerk", {"task": "Refund."}), REFUND, "1", "2"], config) as (client, _):
        (session := client.session()).call("Refund A.")
        (child,) = client.list_sessions(parent=session.id)
        report, _ = replayed(client.session(child.id), [REFUND, "1"], config)
    assert "background" in report.turns[0].skipped


def test_a_retry_counts_as_part_of_the_turn_that_failed():
    config = Shop().config(max_steps=2)
    with serving([Reply(status=401), LOOK, REFUND, "Done."], config) as (client, _):
        session = client.session()
        for attempt in (lambda: session.call("Refund A."), session.retry):
            with pytest.raises(sojourn.TurnFailedError):
                attempt()
        session.retry()
        recording = exported(session)
    report, _ = replayed(recording, [LOOK, REFUND, "Done."], config)
    assert statuses(report) == ["same"] and report.turns[0].replayed.text == "Done."


def test_a_redacted_turn_is_skipped_and_its_words_stay_out():
    with serving(["Noted.", "Hello."]) as (client, _):
        session = client.session()
        session.call("My password is swordfish.")
        session.call("Hello?")
        session.redact(2)
        recording = exported(session)
    report, (request,) = replayed(recording, None)
    assert statuses(report) == ["skipped", "same"] and b"swordfish" not in request.raw
    assert "An earlier message was redacted" in str(report)


def test_a_turn_that_used_a_providers_tool_is_skipped():
    recording = record([Reply("Sunny.", cites="https://weather.example/today")], {})
    report, requests = replayed(recording, [])
    assert "its provider ran a tool" in report.turns[0].skipped and not requests


def test_a_session_with_no_turn_does_not_pass():
    with serving([]) as (client, _):
        session = client.session(history=[{"role": "user", "content": "Earlier."}])
        report, _ = replayed(session, [], allow_skips=True)
    assert statuses(report) == ["skipped"] and not report.passed


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
async def test_every_turn_of_every_stored_export_is_accounted_for(folder):
    def pay(amount: int) -> str:
        raise AssertionError("a worker's function was called")

    sessions = []
    for path in sorted(FIXTURES.glob(f"{folder}/*.sojourn.gz")):
        with gzip.open(path) as file:
            sessions.append(await run.read(file, path.name))
    with ScriptedModel(lambda _: "3") as model:
        config = scripted(model, agents.CONFIG)
        report = await run.replay(sessions, config, run.Options(workers={"shop": [pay]}, jobs=4))
    assert "error" not in statuses(report), report
    found = {(turn.session_id, turn.number): turn for turn in report.turns}
    for recording, _ in sessions:
        for event in recording.events:
            queued = event.turn_queued
            if event.HasField("turn_queued") and not (
                queued.brought_in or queued.retry_of or queued.call_id
            ):
                assert (recording.session_id, event.turn) in found
    assert found["conversation", 1].status == "same"
    assert ("Release 0.1.0" in str(found["conversation", 1])) == (folder == "format-1")
    assert "not made: report {}" in str(found["tools", 1])
    assert "loop" in found["loops", 1].skipped and "workflow" in found["workflow", 1].skipped
