import datetime

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Reply
from tests.sdk.support import until


def reaches(session, status, iterations):
    def loop():
        [loop] = session.loops()
        return (loop.status, loop.iterations) == (status, iterations) and loop

    return until(loop)


def test_controls(session, model):
    number = session.start_loop("check", every="1h", max_iterations=9, signal_key="deployed")
    revision = reaches(session, pb.LOOP_STATUS_WAITING, 1).revision
    session.run_loop(number, revision=revision)
    reaches(session, pb.LOOP_STATUS_WAITING, 2)
    with pytest.raises(sojourn.SojournError, match="revision"):
        session.pause_loop(number, revision=revision)
    session.pause_loop(number)
    reaches(session, pb.LOOP_STATUS_PAUSED, 2)
    session.resume_loop(number)
    session.signal("deployed", {"version": "v42"})
    reaches(session, pb.LOOP_STATUS_WAITING, 3)
    assert "v42" in model.requests[2].text
    session.stop_loop(number, reason="Enough.")
    assert reaches(session, pb.LOOP_STATUS_STOPPED, 3).reason == "Enough."


def test_policies_and_limits_arrive_as_given(session):
    session.pause()
    end = datetime.datetime(2999, 1, 1, tzinfo=datetime.UTC)
    session.start_loop("a", cron="0 2 * * *", time_zone="Europe/Oslo", end_time=end)
    bounds = sojourn.ModelPlanner(30, datetime.timedelta(hours=2))
    session.start_loop("b", planner=bounds, max_active_time="1d")
    cron, planned = (loop.spec for loop in session.loops())
    assert cron.cron == pb.Cron(expression="0 2 * * *", time_zone="Europe/Oslo")
    assert cron.limits.end_time.ToDatetime(datetime.UTC) == end
    delays = planned.model_planner.min_delay, planned.model_planner.max_delay
    assert [span.seconds for span in (*delays, planned.limits.max_active_time)] == [30, 7200, 86400]
    with pytest.raises(sojourn.SojournError, match="nobody"):
        session.start_loop("c", planner="nobody", unlimited=True)
    with pytest.raises(sojourn.InvalidArgumentError, match="limit"):
        session.start_loop("d", every=60)


def test_an_interrupted_loop_is_retried(session, model):
    model.add(*[Reply(status=401)] * 20)
    number = session.start_loop("check", every="1h", unlimited=True)

    def interrupted():
        [loop] = session.loops()
        if loop.status == pb.LOOP_STATUS_WAITING:
            session.run_loop(number)
        return loop.status == pb.LOOP_STATUS_INTERRUPTED

    until(interrupted)
    made = len(model.requests)
    session.retry_loop(number)
    assert model.request(made).wait().text.endswith("check")


@pytest.mark.parametrize("config", [{"scheduler": False}])
def test_deliver_due_stands_in_for_the_scheduler(client, session):
    session.start_loop("check", every=1, max_iterations=2)
    reaches(session, pb.LOOP_STATUS_WAITING, 1)
    assert [state.id for state in client.list_sessions(with_loops=True)] == [session.id]
    until(lambda: client.deliver_due().delivered)
    reaches(session, pb.LOOP_STATUS_LIMITED, 2)
