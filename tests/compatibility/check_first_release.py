"""What was written for the first release runs against today's server, by that release's tests."""

import os
import subprocess
import sys

import pytest

from tests.compatibility.first_release import unpack, use_its_sdk

pytestmark = pytest.mark.timeout(900)

SAMPLES = ["tests/manual/test_samples.py", "tests/sdk/test_manual.py"]
SDK_TOPICS = [
    "access",
    "chat",
    "children",
    "client_tools",
    "journal",
    "loops",
    "turns",
    "workflows",
]
# The changelog asks scripts with an exact list of tools to allow for `read_result`.
UPGRADE_STEPS = [
    ("examples/delegation/main.py", "(tool,) =", "(tool, _) ="),
    (
        "tests/sdk/test_client_tools.py",
        'offered() == ["refund"]',
        'offered() == ["refund", "read_result"]',
    ),
]


@pytest.fixture
def release(pytestconfig, tmp_path):
    unpack(pytestconfig.rootpath, folder := tmp_path / "release")
    for name, old, new in UPGRADE_STEPS:
        text = (folder / name).read_text(encoding="utf-8")
        (folder / name).write_text(text.replace(old, new), encoding="utf-8")
    return folder


def run_its_tests(release, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", release.with_name("runs")]
    environment = os.environ | {"SOJOURN_TEST_POSTGRES": ""}
    assert subprocess.run([*command, *arguments], cwd=release, env=environment).returncode == 0


def test_its_examples_samples_and_configs_work_after_an_upgrade(release):
    configs = "tests/manual/test_pages.py::test_each_config_loads", "tests/acting/test_manual.py"
    run_its_tests(release, "tests/examples", *SAMPLES, *configs)


def test_its_sdk_works_with_an_upgraded_server(release):
    use_its_sdk(release)
    topics = [f"tests/sdk/test_{topic}.py" for topic in SDK_TOPICS]
    # Its two APIs share their logic, so they send the same requests.
    run_its_tests(release, *SAMPLES, *topics, "-k", "not async")
