"""Metrics, scraped over HTTP as Prometheus would."""

import socket

import pytest

from sojourn_server import Review, Server
from sojourn_server.errors import StartupError
from tests.harness import until
from tests.operations.support import approve, running, scrape

METRICS = {"metrics": 0}


async def test_turns_tokens_calls_and_times_are_counted(model, tmp_path):
    async with running(model, tmp_path / "db", telemetry=METRICS) as client:
        for text in ("hello", "fail", "break", "delegate"):
            await client.run(text)
        seen = await until(lambda: scrape(client), lambda s: s["event_loop_lag_seconds_count"])

    assert client.server.metrics_address.startswith("127.0.0.1:")
    counters = {name: value for name, value in seen.items() if "_total " in name}
    assert counters == {
        "turns_total default completed": 3,
        "turns_total default failed": 1,
        "turns_total helper completed": 1,
        # A child's tokens are its own, and are not counted again when it reports.
        "tokens_total default input": 50,
        "tokens_total default output": 15,
        "tokens_total helper input": 20,
        "tokens_total helper output": 6,
        "tool_calls_total failed": 1,
        "tool_calls_total succeeded": 2,
    }
    assert seen["first_token_seconds_count scripted"] == 4
    assert seen["commit_seconds_count"] >= 10
    assert seen["resident_sessions"] == 2


async def test_a_session_that_waits_is_counted_while_no_server_holds_it(model, tmp_path):
    async with running(model, tmp_path / "db", telemetry=METRICS) as client:
        assert (await scrape(client))["sessions waiting"] == 0
        await client.run("pay")
        assert (await scrape(client))["waits_total review"] == 1
    async with running(model, tmp_path / "db", telemetry=METRICS) as client:
        seen = await scrape(client)
        assert (seen["sessions waiting"], seen["resident_sessions"]) == (1, 0)
        await approve(client)
        assert (await scrape(client))["sessions waiting"] == 0


async def test_a_reply_that_is_held_for_review_is_counted_once(model, tmp_path):
    agents = {"default": {"output_guards": [lambda text: Review("Is it fair?")]}, "helper": {}}
    async with running(model, tmp_path / "db", telemetry=METRICS, agents=agents) as client:
        await client.run("hello")
        await approve(client)
        assert (await scrape(client))["tokens_total default input"] == 10


async def test_no_name_that_a_client_chooses_becomes_a_label(model, tmp_path):
    async with running(model, tmp_path / "db", telemetry=METRICS) as client:
        await client.run("hello", "chosen", options={"profile": {"model": "scripted:chosen"}})
        assert "chosen" not in str(await scrape(client))


async def test_a_metrics_port_that_is_taken_stops_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        telemetry = {"metrics": taken.getsockname()[1]}
        server = Server({}, listen="127.0.0.1:0", store=str(tmp_path / "db"), telemetry=telemetry)
        with pytest.raises(StartupError, match=r"cannot serve metrics on 127.0.0.1:\d+: .*in use"):
            await server.start()


@pytest.mark.parametrize(
    ("telemetry", "cause"),
    [
        ({"metrics": "everywhere"}, "metrics must be a port or HOST:PORT"),
        ({"metrics": 70000}, "metrics must be a port or HOST:PORT"),
        ({"metrics": True}, "telemetry.metrics"),
        ({"log": "xml"}, "telemetry.log"),
        ({"trace_content": True}, "needs traces = true"),
    ],
)
def test_bad_settings_are_named(telemetry, cause):
    with pytest.raises(StartupError, match=cause):
        Server({}, telemetry=telemetry)
