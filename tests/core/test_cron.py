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
