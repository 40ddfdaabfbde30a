"""What the server promises to providers, and what it makes of their answers."""

import asyncio
import functools
import threading

import pytest

from sojourn import v1 as pb
from sojourn_server.core.workflows import sizes
from sojourn_server.providers import (
    Absent,
    Fail,
    Pass,
    ProviderRefused,
    Record,
    Unavailable,
    Value,
    calls,
)
from tests.harness import reason, refusal, until
from tests.workflows.support import LATER, Check, Evidence, Instance, inputs_of, one_step, step

UNCLEAR = [None, "yes", 1, Pass, Unavailable("later"), KeyError("x"), SystemExit(0)]
UNCLEAR += [asyncio.CancelledError()]


@pytest.mark.parametrize("result", [*UNCLEAR, Value(True), ProviderRefused("no")], ids=repr)
async def test_anything_unclear_from_a_check_holds_the_answer(lab, result):
    check = Check(result)
    it = await lab(["Mine."], c=check)
    instance = await it.open()
    (held,) = (await instance.waits("'c'")).steps
    assert (held.status, held.attempts[0].answer_json) == (pb.STEP_STATUS_HELD, '"Mine."')
    assert not held.attempts[0].verdicts and not held.output_json
    check.set(results=[Pass()])
    assert await instance.output() == "Mine."


@pytest.mark.parametrize(
    "result",
    [*UNCLEAR, Value(object()), Value(float("nan")), Value("x" * 2**22)],
    ids=lambda result: type(result).__name__,
)
async def test_anything_unclear_from_evidence_is_never_taken_for_absence(lab, result):
    evidence = Evidence(result)
    it = await lab(e=evidence, workflows=one_step(inputs={"fact": "evidence.e?"}))
    instance = await it.open()
    (waiting,) = (await instance.waits("'e'")).steps
    assert waiting.status == pb.STEP_STATUS_WAITING and not waiting.attempts
    evidence.set(results=[Value("found")])
    await instance.output()
    assert inputs_of(it.model.requests[0]) == {"fact": "found"}


async def test_a_check_that_runs_out_of_time_is_aborted_and_asked_again_unprompted(lab):
    check = Check(hold="check")
    it = await lab(["Mine."], c={"python": check, "timeout": 0.05}, hibernate_after=0)
    instance = await it.open()
    await instance.waits("timed out after 0.05 s")
    assert check.cleaned
    check.release.set()
    assert await instance.output() == "Mine."


async def test_absent_evidence_binds_null_or_fails_the_step(lab):
    workflows = one_step(inputs={"fact": "evidence.e?"})
    workflows["strict"] = one_step(inputs={"fact": "evidence.e"})["w"]
    it = await lab(e=lambda assignment: Absent("no such row"), workflows=workflows)
    (attempt,) = (await (await it.open()).ended()).steps[0].attempts
    assert inputs_of(it.model.requests[0]) == {"fact": None}
    cited = pb.Citation(input="fact", provider="e", detail="no such row", absent=True)
    assert list(attempt.citations) == [cited]
    assert (await (await it.open(name="strict", id="j")).failure()).reason == "INPUT_ABSENT"


@pytest.mark.parametrize(("immutable", "seen"), [(True, [1, 1]), (False, [1, 2])])
async def test_only_live_evidence_is_acquired_again(lab, immutable, seen):
    evidence = Evidence(*(Value(n, f"v{n}", immutable) for n in (1, 2)))
    it = await lab(c=Check(Fail("again"), Pass()), e=evidence)
    attempts = (await (await it.open()).ended()).steps[0].attempts
    assert [inputs_of(request)["fact"] for request in it.model.requests] == seen
    cited = [(c.detail, c.immutable) for attempt in attempts for c in attempt.citations]
    assert cited == [(f"v{n}", immutable) for n in seen]


async def test_odd_and_long_text_is_mended_and_bounded(lab):
    odd = "\ud83d" + "x" * 100_000
    it = await lab(c=Check(Fail(odd), Pass()), e=Evidence(Value("a fact", odd)))
    first, _ = (await (await it.open()).ended()).steps[0].attempts
    assert first.verdicts[0].feedback == "\ufffd" + "x" * 15_998 + "…"
    assert len(first.citations[0].detail) == 2000


async def test_no_altered_value_passes_for_evidence(lab):
    it = await lab(e=Evidence(Value([b"caf\xe9.txt".decode(errors="surrogateescape")])))
    await (await it.open()).waits("its value is not JSON: it holds a lone surrogate")
    assert not it.model.requests


async def test_checks_are_pinned_from_the_participant_and_evidence_from_the_workflow(lab):
    check, evidence = Check(requires=["e"]), Evidence()
    settings = {"c": {"strict": True}, "e": {"of": "the participant"}}
    workflow = {
        "steps": {"a": step(participant="p", checks=["c"], inputs={"fact": "evidence.e"})},
        "participants": {"p": {"agent": "default", "settings": settings}},
        "settings": {"e": {"of": "the workflow"}},
    }
    it = await lab(["Mine."], c=check, e=evidence, workflows={"w": workflow})
    await (await it.open(7)).output()
    ((pin, answer, required),) = check.asked
    assert (pin, evidence.asked[0][0]) == ({"strict": True}, {"of": "the workflow"})
    assert (required["e"].provider, required["e"].pin) == (evidence, {"of": "the participant"})
    told = answer.assignment
    assert (told.step, told.attempt, told.input, told.inputs) == ("a", 1, 7, {"fact": "a fact"})
    assert "the participant" not in str(await it.client.events("i"))


async def test_a_plain_function_takes_its_settings_as_keywords(lab):
    async def cite(assignment, prefix):
        return Value(prefix + assignment.input)

    workflows = one_step(inputs={"fact": "evidence.e"}, checks=["c"])
    workflows["w"]["settings"] = {"e": {"prefix": "re: "}}
    check = functools.partial(lambda wanted, answer: answer.value == wanted, "Right.")
    it = await lab(["Wrong.", "Right."], c=check, e=cite, workflows=workflows)
    assert await (await it.open("tea")).output() == "Right."
    assert inputs_of(it.model.requests[0]) == {"fact": "re: tea"}


@pytest.mark.parametrize(
    ("made", "why", "words"),
    [
        (ProviderRefused("not for you"), "PROVIDER_REFUSED", "not for you"),
        (OSError("down"), "PROVIDER_MISSING", "OSError: down"),
        (object(), "PROVIDER_MISSING", "not JSON"),
        ("x" * 2**16, "PROVIDER_MISSING", "larger than 64 KiB"),
    ],
    ids=["refused", "raised", "odd", "large"],
)
async def test_without_a_pin_no_instance_opens(lab, made, why, words):
    class Pinning(Check):
        async def pin(self, settings):
            if isinstance(made, Exception):
                raise made
            return made

    it = await lab(c=Pinning())
    error = await refusal(it.open())
    assert reason(error) == why and "'c'" in error.details() and words in error.details()
    assert not (await it.client.ListSessions()).sessions


async def test_a_check_may_refuse_the_opening_of_an_assignment(lab):
    class Choosy(Check):
        async def admit(self, pin, assignment):
            raise ProviderRefused(f"cannot judge {assignment.step}")

    it = await lab(c=Choosy())
    failure = await (await it.open()).failure()
    assert failure.reason == "PROVIDER_REFUSED" and "cannot judge a" in failure.message
    assert not it.model.requests


async def test_a_name_is_bound_at_run_time_and_only_to_its_kind(lab):
    it = await lab(["Mine."], c=LATER)
    assert "'c' is not bound" in (await refusal(it.open())).details()
    with pytest.raises(TypeError, match="CheckProvider"):
        it.providers.bind("c", Evidence())
    await asyncio.to_thread(it.providers.bind, "c", lambda answer: True)
    assert await (await it.open()).output() == "Mine."


async def test_disposal_aborts_a_pin_and_waits_for_it(lab):
    check = Check(hold="pin")
    it = await lab(c=check)
    opening = asyncio.ensure_future(refusal(it.open()))
    await check.entered.wait()
    await asyncio.to_thread(asyncio.run, check.dispose())
    assert check.cleaned
    assert "disposed" in (await opening).details()


async def test_hanging_up_aborts_a_pin(lab):
    check = Check(hold="pin")
    it = await lab(c=check)
    call = it.client.StartWorkflow(name="w")
    await check.entered.wait()
    call.cancel()
    await until(lambda: check.cleaned)
    assert not (await it.client.ListSessions()).sessions


@pytest.mark.parametrize("how", ["dispose", "cancel", "delete", "stop"])
@pytest.mark.parametrize("method", ["acquire", "check"])
async def test_what_is_in_flight_is_aborted_and_waited_for(lab, method, how):
    check, evidence = Check(hold=method), Evidence(hold=method)
    provider = check if method == "check" else evidence
    it = await lab(c=check, e=evidence)
    instance = await it.open()
    await provider.entered.wait()
    ends = {
        "dispose": provider.dispose,
        "cancel": lambda: instance.submit(cancel={}),
        "delete": lambda: it.client.DeleteSession(session_id="i"),
        "stop": it.stop,
    }
    await ends[how]()
    assert provider.cleaned


async def test_a_call_that_ignores_its_abort_is_waited_for_only_so_long(lab, monkeypatch, caplog):
    monkeypatch.setattr(calls, "SETTLE_SECONDS", 0.05)
    entered, release = threading.Event(), threading.Event()
    it = await lab(c=lambda answer: entered.set() or release.wait())
    instance = await it.open()
    await until(entered.is_set)
    await it.providers["c"].dispose()
    assert "still running" in caplog.text
    release.set()
    assert not (await instance.waits("disposed")).steps[0].attempts[0].verdicts


async def test_subscribers_hear_of_changes_and_of_disposal_once():
    check, heard = Check(), []
    check.subscribe(lambda: 1 / 0)
    check.subscribe(lambda: heard.append(check.disposed))
    check.subscribe(lambda: heard.append("gone"))()
    check.notify()
    await check.dispose()
    await check.dispose()
    assert heard == [False, True]


async def test_a_provider_cannot_change_what_the_participant_is_given(lab):
    def meddle(assignment):
        return Value(assignment.inputs["order"].pop("id"))

    it = await lab(e=meddle, workflows=one_step(inputs={"order": "input", "fact": "evidence.e"}))
    await (await it.open({"id": 7})).output()
    assert inputs_of(it.model.requests[0]) == {"order": {"id": 7}, "fact": 7}


async def test_a_provider_says_why_it_is_unavailable_and_is_told_what_it_acquires(lab):
    it = await lab(["Mine."], e=(evidence := Evidence()), c=(check := Check(hold="check")))
    instance = await it.open()
    await check.entered.wait()
    check.set(up=Unavailable("its licence has run out"))
    await instance.waits("'c' is not available: its licence has run out")
    assert evidence.asked[0][1].acquiring == ("fact",)


async def test_a_provider_pins_from_the_participants_whole_spec_and_cannot_change_it(lab):
    class Knowing(Check):
        async def pin_for(self, participant, settings):
            pin = [participant.name, participant.spec.instructions, participant.settings, settings]
            participant.spec.instructions = "Meddled."
            return pin

    settings = {"c": {"strict": True}, "e": {"of": "p"}}
    steps = {"a": step(participant="p", checks=["c"])}
    steps["b"] = {"python": lambda: 1, "checks": ["c"], "after": ["a"]}
    workflow = {"steps": steps, "participants": {"p": {"agent": "default", "settings": settings}}}
    it = await lab(
        c=(check := Knowing()),
        e=Evidence(),
        agents={"default": {"instructions": "Be brief."}},
        workflows={"w": workflow},
    )
    await (await it.open()).output()
    assert [pin for pin, *_ in check.asked] == [["p", "Be brief.", settings, settings["c"]], {}]
    assert it.model.requests[0].instructions == "Be brief."


class Recording(Check):
    async def admit(self, pin, assignment):
        return Record({"attempt": assignment.attempt})


async def test_a_check_is_given_what_it_recorded_as_the_attempt_opened(lab, tmp_path):
    config = {"store": str(tmp_path / "sojourn.db"), "workflows": one_step(checks=["c", "other"])}
    config["checks"] = {"other": {"python": (other := Check())}}
    before = await lab(["One."], c=(held := Recording(hold="check")), **config)
    await before.open()
    await held.entered.wait()
    await before.stop()
    after = await lab(["Two."], c=(check := Recording(Fail("no"), Pass())), **config)
    attempts = (await Instance(after.client).ended()).steps[0].attempts
    assert [answer.recorded for _, answer, _ in check.asked] == [{"attempt": 1}, {"attempt": 2}]
    assert [answer.recorded for _, answer, _ in other.asked] == [None]
    assert [[record.check for record in each.records] for each in attempts] == [["c"], ["c"]]


@pytest.mark.parametrize("given", [object(), Record(object()), Record("x" * 2**14)], ids=range(3))
async def test_only_a_record_is_recorded_and_no_attempt_opens_without_it(lab, given):
    class Admitting(Check):
        async def admit(self, pin, assignment):
            return given

    it = await lab(["Mine."], c=Admitting())
    instance = await it.open()
    if isinstance(given, Record):
        assert not (await instance.waits("its record is")).steps[0].attempts
    else:
        assert await instance.output() == "Mine."


async def test_records_count_towards_what_an_instance_may_store(lab, monkeypatch):
    class Wordy(Check):
        async def admit(self, pin, assignment):
            return Record("x" * 2000)

    monkeypatch.setattr(sizes, "MAX_ALL_INPUTS_BYTES", 1000)
    it = await lab(c=Wordy(Fail("no")))
    assert (await (await it.open()).failure()).reason == "INPUTS_TOO_LARGE"
