"""Cron schedules follow the wall clock of their zone, also on the days that it jumps."""

from datetime import datetime

import pytest

from sojourn import v1 as pb
from sojourn_server.core.loops.iterations import scheduled


def due_after(expression, now, zone="America/New_York"):
    spec = pb.LoopSpec(cron=pb.Cron(expression=expression, time_zone=zone))
    plan = scheduled(spec, int(datetime.fromisoformat(now).timestamp() * 1000))
    return plan.due_time.seconds


@pytest.mark.parametrize(
    ("expression", "now", "due"),
    [
        pytest.param("0 9 * * *", "03-13T09:00-05", "03-14T09:00-04", id="a 23-hour day"),
        pytest.param("0 9 * * *", "11-06T09:00-04", "11-07T09:00-05", id="a 25-hour day"),
        pytest.param("30 2 * * *", "03-14T00:00-05", "03-14T03:00-04", id="a skipped time runs"),
        pytest.param("30 2 * * *", "03-14T03:00-04", "03-15T02:30-04", id="and only once"),
        pytest.param("30 1 * * *", "11-07T00:00-04", "11-07T01:30-04", id="a doubled time runs"),
        pytest.param("30 1 * * *", "11-07T01:30-04", "11-08T01:30-05", id="not twice"),
        pytest.param("30 1 * * *", "11-07T01:10-05", "11-08T01:30-05", id="nor in the past"),
        pytest.param("0 * * * *", "11-07T01:00-04", "11-07T01:00-05", id="hourly, falling back"),
        pytest.param("0 * * * *", "03-14T01:00-05", "03-14T03:00-04", id="hourly, springing on"),
    ],
)
def test_daylight_saving(expression, now, due):
    assert due_after(expression, f"2027-{now}") == datetime.fromisoformat(f"2027-{due}").timestamp()


@pytest.mark.parametrize(
    ("expression", "times"),
    [
        ("@hourly", "01-06T13:00 01-06T14:00"),
        (" @Daily ", "01-07T00:00 01-08T00:00"),
        ("@weekly", "01-10T00:00 01-17T00:00"),
        ("@monthly", "02-01T00:00 03-01T00:00"),
        ("0 9 * * SAT-SUN", "01-09T09:00 01-10T09:00 01-16T09:00"),
        ("0 9 * * 6-0", "01-09T09:00 01-10T09:00 01-16T09:00"),
        ("0 9 * * 7-1", "01-10T09:00 01-11T09:00 01-17T09:00"),
        ("0 9 * * fri-mon/2", "01-08T09:00 01-10T09:00 01-15T09:00"),
        ("0 9 ? * Thurs, Monday", "01-07T09:00 01-11T09:00 01-14T09:00"),
        ("0 9 * * FRI#2", "01-08T09:00 02-12T09:00"),
        ("0 23-1 * * *", "01-06T23:00 01-07T00:00 01-07T01:00 01-07T23:00"),
        ("0 0 L December-Feb ?", "01-31T00:00 02-28T00:00 12-31T00:00"),
    ],
)
def test_the_forms_that_people_write(expression, times):
    now = "2027-01-06T12:00+00"  # This is a Wednesday.
    for time in times.split():
        due = f"2027-{time}+00"
        assert due_after(expression, now, "UTC") == datetime.fromisoformat(due).timestamp()
        now = due
