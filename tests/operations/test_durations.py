"""One form of duration in the config, its variables, the command line and the SDK."""

from datetime import timedelta

import pytest

import sojourn
from sojourn.durations import duration_text, seconds_in
from sojourn_server import Plan
from sojourn_server.config import load
from sojourn_server.config.durations import _hints, is_duration
from sojourn_server.config.fields import Section
from sojourn_server.config.telemetry import retention_seconds
from sojourn_server.errors import StartupError
from sojourn_server.testing import Gate, Reply, ScriptedServer

FORMS = [90, 90.0, "90", "90s", "1m30s", " 1.5 Minutes ", "1min 30sec", "90000ms"]


@pytest.mark.parametrize("span", [*FORMS, timedelta(seconds=90)])
def test_each_form_means_the_same_in_every_kind_of_section(span):
    config = load(
        {
            "lease": span,
            "jwt": {"issuer": "a", "audience": "b", "jwks": "keys.json", "keys_max_age": span},
            "tenant_defaults": {"token_period": span},
            "tenants": {"acme": {"token_period": span}},
            "tools": {"pay": {"python": "shop:pay", "review_timeout": span}},
            "agents": {"default": {"patience": span}},
        }
    )
    assert {
        config.lease,
        config.jwt.keys_max_age,
        config.tenant_defaults.token_period,
        config.tenants["acme"].token_period,
        config.tools["pay"].review_timeout,
        config.agents["default"].patience,
    } == {90}


def test_no_key_that_holds_a_time_lacks_the_form():
    times = ("timeout", "_age", "_after", "_grace", "_delay", "_time", "lease", "patience")
    kinds, found = [Section], []
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        found += [(key, hint) for key, hint in _hints(kind).items() if key.endswith(times)]
    assert len(found) > 15
    assert [key for key, hint in found if not is_duration(hint)] == []


@pytest.mark.parametrize("span", ["", "soon", "5 months", "1h30", "1,5h", "-5m", "nan", True, [1]])
def test_what_is_no_duration_is_named_with_its_key(span):
    with pytest.raises(StartupError, match=r"agents\.a: `patience` must be a duration such as"):
        load({"agents": {"a": {"patience": span}}})
    with pytest.raises(StartupError, match=r"`tenant_defaults\.token_period` must be a duration"):
        load({"tenant_defaults": {"token_period": span}})


@pytest.mark.parametrize("span", ["0s", "-1", "2h", "inf"])
def test_a_duration_keeps_its_range(span):
    with pytest.raises(StartupError, match=r"workers\.w: .* at `lease`"):
        load({"workers": {"w": {"lease": span}}})


def test_a_variable_takes_the_form(monkeypatch):
    monkeypatch.setenv("SOJOURN_HIBERNATE_AFTER", "5m")
    monkeypatch.setenv("SOJOURN_LEASE", "2.5")
    monkeypatch.setenv("SOJOURN_RETENTION", "2w")
    config = load({})
    assert (config.hibernate_after, config.lease) == (300, 2.5)
    assert retention_seconds(config.retention) == 14 * 86_400
    monkeypatch.setenv("SOJOURN_LEASE", "long")
    with pytest.raises(StartupError, match="SOJOURN_LEASE: it must be a duration"):
        load({})


def test_a_retention_that_could_be_months_is_refused():
    assert retention_seconds("30min") == retention_seconds(timedelta(minutes=30)) == 1800
    assert retention_seconds("1h30m") == 5400
    for doubtful in ("6M", "1m15d", "1m 2w"):
        with pytest.raises(StartupError, match="could be minutes or months"):
            load({}, retention=doubtful)


def test_an_age_is_written_in_the_form_that_is_read():
    texts = [duration_text(seconds) for seconds in (0, 59, 61, 3600, 3605, 183_660)]
    assert texts == ["0s", "59s", "1m1s", "1h", "1h", "2d3h"]
    assert seconds_in("age", texts[-1]) == 183_600


def test_the_sdk_the_command_line_and_a_planner_take_the_form(cli):
    planners = {"slow": {"python": lambda _: Plan("later", delay="2 days")}}
    with (
        ScriptedServer([Reply("Late.", hold=(gate := Gate())), "Ok."], planners=planners) as server,
        sojourn.Client(server.address, timeout="1m", reconnect_timeout=timedelta(1)) as client,
    ):
        session = client.session("s", agent="default")
        with pytest.raises(sojourn.InvalidArgumentError, match="timeout must be a duration"):
            session.call("Hello", timeout="soon")
        with pytest.raises(sojourn.DeadlineExceededError, match=r"no answer in 0\.05 s"):
            session.call("Hello", timeout="50ms")
        gate.open()
        start = "loops", "start", "Go.", "--server", server.address, "--session", "s", "--unlimited"
        cli(*start, "--planner", "slow")
        plans = (e for e in session.events(follow=True) if e.HasField("loop_planned"))
        planned = next(e for e in plans if e.loop_planned.plan.reason == "later")
        due_time = planned.loop_planned.plan.due_time
        assert due_time.seconds - planned.time.seconds == 2 * 86_400
        server.model.add("Ok.")
        cli(*start, "--every", "5400")
        assert list(session.loops())[1].spec.every.seconds == 5400
