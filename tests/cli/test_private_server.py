"""A command that starts a server of its own does what a running server would have done."""

import pytest

from sojourn_server.testing import Call

FOLDERS = """
    [workflows.w.steps.a]
    command = ["touch", "personal.txt"]
    cwd = "work/{instance}"
"""


@pytest.fixture
def without_a_model(cli):
    """The provider is in the config, and only `--model` names it."""
    config = cli.config.replace('model = "scripted:model"', "")
    config = config.replace("base_url", "extra_body.seed = 7\nbase_url")
    config += '[workflows.w.steps.a]\nparticipant = "default"\ntask = "Refund."\n'
    (cli.folder / "sojourn.toml").write_text(config)
    cli.model.add(Call("refund", {"amount": 5}), "Refunded.")


@pytest.mark.usefixtures("without_a_model")
@pytest.mark.parametrize(
    "command",
    [("run", "Refund.", "--agent", "default", "--session"), ("workflows", "run", "w", "--id")],
)
def test_the_demo_never_takes_the_place_of_a_model_that_a_flag_gave(cli, command):
    cli(*command, "s", "--model", "scripted:model", status=3)
    (review,) = cli.json("reviews", "list")
    cli("reviews", "approve", "s", review["wait"]["id"])
    assert cli.model.requests[1].results[0].text == "Refunded 5."
    assert cli.model.requests[1].body["seed"] == 7


@pytest.mark.parametrize(
    "removal", [("sessions", "delete", "i"), ("erase", "--owner", "ada", "--yes")]
)
def test_an_instances_folder_goes_with_it(cli, removal):
    cli.configure(FOLDERS)
    cli("workflows", "run", "w", "--id", "i", "--owner", "ada")
    assert list(cli.folder.glob("work/*/personal.txt"))
    cli(*removal)
    assert not list(cli.folder.glob("work/*/personal.txt"))
