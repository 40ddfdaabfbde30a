"""Work that crashes the server is found and fails, and the work beside it finishes."""

import asyncio
import functools

import pytest

from sojourn import v1 as pb
from sojourn_server.core.subjects import DECIDING, LOADING
from sojourn_server.engine.crashes.probation import Probation
from sojourn_server.engine.crashes.verdict import Sighting, judge
from sojourn_server.store import SessionRef
from tests.abuse.supervision import Farm
from tests.harness import command, reason, refusal

pytestmark = pytest.mark.timeout(180)


@pytest.fixture
async def farm(tmp_path):
    async with Farm(tmp_path) as farm:
        await farm.add_bystanders()
        yield farm


def assert_took(farm, crashes):
    """With no signal to go by, each of the three bystanders may once run at the fatal moment."""
    assert crashes <= farm.crashes <= crashes + 3 * (crashes > 1)


@pytest.mark.parametrize(
    ("tool", "how", "crashes"),
    [
        ("sync", "segfault", 1),
        ("sync", "exit", 3),
        ("sync", "killed", 3),
        ("sync", "bloated", 3),
        ("async", "abort", 1),
        ("async", "exit", 3),
        ("threaded", "segfault", 1),
        ("once", "segfault", 1),
    ],
)
async def test_a_tool_that_crashes_the_server_is_named_and_not_retried(farm, tool, how, crashes):
    await farm.begin("bad", f"{tool} {how}")
    assert "the tool crashed the server" in (await farm.result("bad")).text
    assert f"session 'bad': the tool {tool} " in farm.log
    await farm.assert_bystanders_finish()
    assert_took(farm, crashes)


async def test_a_tool_that_ends_the_process_once_is_named_in_the_log(tmp_path):
    async with Farm(tmp_path) as farm:
        await farm.begin("bad", "once exit")
        await farm.result("bad")
        assert "session 'bad' of the tenant 'default' was in its tool " in farm.log


async def test_a_crash_in_a_thread_of_the_tools_own_is_found_by_taking_turns(tmp_path):
    async with Farm(tmp_path) as farm:
        await farm.begin("bad", "sync stray")
        assert "the tool crashed the server" in (await farm.result("bad")).text
        assert farm.crashes == 3


@pytest.mark.parametrize(
    ("poison", "crashes"),
    [("guard: segfault", 1), ("guard: exit", 3), ("context: abort", 1), ("reply: killed", 3)],
)
async def test_other_work_that_crashes_the_server_fails_its_turn(farm, poison, crashes):
    await farm.begin("bad", poison, poison=poison)
    assert (await farm.result("bad")).failure.reason == "CRASH_LOOP"
    assert "session 'bad' of the tenant 'default' crashed the server" in farm.log
    await farm.assert_bystanders_finish()
    assert_took(farm, crashes)


async def test_a_guard_that_ends_the_process_with_no_company_takes_three_crashes(tmp_path):
    async with Farm(tmp_path) as farm:
        await farm.begin("bad", "guard: exit")
        assert (await farm.result("bad")).failure.reason == "CRASH_LOOP"
        assert farm.crashes == 3


async def test_a_message_that_crashes_its_prompt_is_withdrawn(tmp_path):
    async with Farm(tmp_path) as farm:
        await farm.begin("bad", "prompt: segfault")
        assert (await farm.result("bad")).failure.reason == "CRASH_LOOP"
        assert (await farm.client.run("Hello", "bad")).turn.result.text == "Hello"
        assert farm.crashes == 1


async def test_several_poisons_are_each_found(farm):
    await farm.begin("background", "aside segfault")
    await farm.begin("tool", "sync exit")
    loop = {"input": {"text": "hi"}, "planner": "fatal", "limits": {"max_iterations": 5}}
    await farm.begin("loop", command(start_loop={"spec": loop}))
    await farm.until(lambda: farm.client.StartWorkflow(name="checked", session_id="flow"))

    assert "the tool crashed the server" in (await farm.result("tool")).text
    assert (await farm.result("flow")).failure.reason == "CRASH_LOOP"
    await farm.happened("background", "tool_finished")
    await farm.session("loop", lambda s: s.loops[0].status == pb.LOOP_STATUS_INTERRUPTED)
    await farm.assert_bystanders_finish()
    assert "the check fatal of the step only crashed" in farm.log


async def test_a_state_that_crashes_the_machine_loses_its_work_and_goes_on(farm):
    await farm.begin("bad", "slow", poison="deciding: segfault")
    await farm.happened("bad", "reply_started")
    (farm.folder / "armed").touch()
    farm.kill()
    assert (await farm.result("bad")).failure.reason == "CRASH_LOOP"
    await farm.assert_bystanders_finish()
    assert farm.crashes == 1
    (farm.folder / "armed").unlink()
    assert (await farm.client.run("Hello", "bad")).turn.status == pb.TURN_STATUS_COMPLETED


async def test_a_journal_that_crashes_its_reader_is_refused_and_can_be_deleted(farm):
    await farm.begin("bad", "loading: segfault slow")
    await farm.happened("bad", "reply_started")
    (farm.folder / "armed").touch()
    farm.kill()
    await farm.logged("in its loading")
    await farm.assert_bystanders_finish()
    assert reason(await refusal(farm.client.run("Hello", "bad"))) == "CRASH_LOOP"
    assert reason(await refusal(farm.client.session("bad"))) == "CRASH_LOOP"
    assert len((await farm.client.ListSessions()).sessions) == 4
    await farm.client.DeleteSession(session_id="bad")
    assert len((await farm.client.ListSessions()).sessions) == 3
    assert farm.crashes == 1


async def test_unrelated_kills_are_held_against_nobody(farm):
    for kills in range(1, 6):
        farm.kill()
        await farm.ran("look", kills + 1)
        await farm.happened("reply", "reply_started", kills + 1)
    await farm.assert_bystanders_finish()


async def test_a_tool_that_only_computes_outlasts_unrelated_kills(tmp_path):
    async with Farm(tmp_path) as farm:
        await farm.begin("busy", "busy busy")
        for kills in range(1, 5):
            await farm.ran("busy", kills)
            farm.kill()
        (farm.folder / "released").touch()
        assert (await farm.result("busy")).text == "done"


def test_a_tool_that_is_computing_at_every_crash_is_blamed_in_the_end():
    records, convictions = [], []
    for run in range(1, 7):
        records = judge([Sighting(1, "tool call_5_0", running=True, steady=True)], records, run)
        convictions.append(records[0].convictions)
    assert convictions == [0, 0, 0, 0, 0, 1]


async def test_a_session_wakes_while_suspects_that_may_need_it_take_turns():
    """A parent's message holds its place until the child has loaded and decided."""
    cut = [(1, "message 7"), (2, LOADING), (2, DECIDING)]
    records = judge([Sighting(*each, presumed=True) for each in cut], [], run=1)
    stand = functools.cache(lambda width, *_: asyncio.Semaphore(width))
    parent = Probation(SessionRef(1, "t", "parent"), None, records[:1], 0, stand)
    child = Probation(SessionRef(2, "t", "child"), None, records[1:], 0, stand)
    async with asyncio.timeout(5), parent.trial("message 7"):
        for subject in (LOADING, DECIDING):
            async with child.trial(subject):
                assert child.watches(subject)


async def test_work_that_the_next_crash_may_convict_resumes_after_the_rest():
    guard, tool = Sighting(1, "guard of 2", running=True), Sighting(2, "tool a", unwatched=True)
    records = judge([guard], judge([guard, tool], [], run=1), run=2) + judge([tool], [], run=1)
    resumed = []

    async def resume(record):
        probation = Probation(SessionRef(record.session, "t", "s"), None, [record], 0, None)
        async with probation.trial(record.subject):
            resumed.append(record.subject)

    await asyncio.gather(*map(resume, records))
    assert resumed == ["tool a", "guard of 2"]


def test_work_that_ran_among_others_takes_turns_until_one_runs_alone():
    crowd = [Sighting(key, "guard of 2", running=True) for key in range(1, 201)]
    records = judge(crowd, [], run=1)
    assert {record.width for record in records} == {25}
    assert judge(crowd, records, run=1) == []
    for run, running, width in ((2, 25, 4), (3, 4, 1)):
        records = judge(crowd[:running], records, run)
        assert {(record.width, record.convictions) for record in records} == {(width, 0)}
    assert [record.convictions for record in judge(crowd[:1], records, run=4)] == [1]


def test_users_code_is_found_although_the_loop_serves_someone_else_at_every_crash():
    records, guard = {}, Sighting(1, "guard of 2", users=True, running=True)
    for run in (1, 2, 3):
        beside = Sighting(100 + run, "model call of turn 1", running=True)
        records |= {each.session: each for each in judge([guard, beside], records.values(), run)}
    assert [session for session, each in records.items() if each.convictions] == [1]


@pytest.mark.parametrize("users", [True, False], ids=["users-code", "seen-as-often"])
def test_work_is_not_blamed_while_its_company_is_as_likely_a_cause(users):
    records, tool = {}, Sighting(1, "tool call_5_0", users=True, running=True)
    for run in range(1, 9):
        beside = Sighting(100 + run * users, "guard of 2", users=users, running=True)
        records |= {each.session: each for each in judge([tool, beside], records.values(), run)}
    assert not any(each.convictions for each in records.values())


def test_strikes_that_chance_has_brought_do_not_add_up():
    records = []
    for run in range(1, 100):
        seen = Sighting(1, "model call of turn 1", running=run % 3 != 0)
        records = judge([seen], records, run) or records
        assert not records[0].convictions
