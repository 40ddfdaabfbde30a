import subprocess
import sys

import pytest


@pytest.fixture
def monitor(pytestconfig, tmp_path):
    command = [sys.executable, pytestconfig.rootpath / "examples/monitor/main.py", "--every", "1ms"]
    return lambda *options: subprocess.check_output([*command, *options], cwd=tmp_path, text=True)


def test_the_agent_checks_until_the_deployment_is_healthy(monitor):
    assert monitor().splitlines() == [
        "Check 1: 1 of 3 replicas are ready.",
        "Check 2: 2 of 3 replicas are ready.",
        "Check 3: All replicas are ready.",
        "The loop ended: the deployment is healthy",
    ]


def test_a_model_that_never_stops_the_loop_meets_its_limit(monitor):
    assert monitor("--model", "demo:echo").endswith("it reached max_iterations\n")
