"""`sojourn workflows`."""

import asyncio
import contextlib
import json
import os
import sys

import click

import sojourn
from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli import options, output, steps
from sojourn_server.cli.output import exact, note, say, say_facts, say_json, say_table
from sojourn_server.cli.run import EXIT_WAITING, abandon, read_stdin
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.waits import explain
from sojourn_server.cli.watcher import acting_on, note_wind_down
from sojourn_server.cli.words import failure_text, outage_among, tokens, when

_id_argument = click.argument("workflow_id", metavar="ID")


@click.group(cls=options.ListingGroup)
def workflows() -> None:
    """Run and follow graphs of checked steps."""


@workflows.command()
@click.argument("name", required=False)
@click.argument("given", metavar="[INPUT]", required=False)
@click.option(
    "--id",
    "workflow_id",
    metavar="ID",
    help="The id to give it. Without NAME, go on with that one.",
)
@options.metadata_option("A label to give it.")
@options.owner_option
@options.model_option
@click.option("--wait", is_flag=True, help="In a pipe, wait for someone else to answer reviews.")
@options.json_option
@targeted
async def run(
    target: Target,
    name: str | None,
    given: str | None,
    workflow_id: str | None,
    metadata: dict[str, str],
    owner: str | None,
    model: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Run a workflow, and print its output on stdout.

    INPUT is JSON, or "-" to read it from stdin. Ctrl-C cancels the instance. The exit status is 1
    if it fails or is cancelled, and 3 if it waits for someone.
    """
    if not (name or workflow_id):
        raise click.UsageError("give a workflow's NAME, or the --id of an instance to go on with")
    value = (
        None
        if given is None
        else options.parse_json(read_stdin() if given == "-" else _text(given))
    )
    async with target.connect("stay", model) as client:
        if model and not target.private:
            raise click.UsageError("--model is for a private server: a running one has its config")
        if name:
            workflow = await client.start_workflow(
                name, value, id=workflow_id, metadata=metadata, owner=owner
            )
        else:
            workflow = client.workflow(workflow_id or "")
        await _see_through(target, client, workflow, until_done=wait, as_json=as_json)


@workflows.command()
@_id_argument
@click.option("--wait", is_flag=True, help="In a pipe, wait for someone else to answer reviews.")
@options.json_option
@targeted
async def retry(target: Target, workflow_id: str, wait: bool, as_json: bool) -> None:
    """Go on with a failed instance, from the steps and items that failed.

    Completed work and its approvals are kept. In all else it is like `run`.
    """
    async with target.connect("stay") as client:
        workflow = client.workflow(workflow_id)
        await workflow.retry()
        await _see_through(target, client, workflow, until_done=wait, as_json=as_json)


async def _see_through(
    target: Target,
    client: sojourn.AsyncClient,
    workflow: sojourn.AsyncWorkflow,
    *,
    until_done: bool,
    as_json: bool,
) -> None:
    note(f"Workflow {exact(workflow.id)} ({exact((await workflow.info()).name)})")
    try:
        await _attend(client, workflow, until_done=until_done)
    # Both of these mean that the user pressed Ctrl-C.
    except (asyncio.CancelledError, click.exceptions.Exit):
        await abandon(workflow.cancel())
        raise
    await note_wind_down(target, client.session(workflow.id))
    await _conclude(client, await workflow.info(), as_json)


def _text(argument: str) -> str:
    return options.decode(os.fsencode(argument), "INPUT")


async def _attend(
    client: sojourn.AsyncClient, workflow: sojourn.AsyncWorkflow, *, until_done: bool
) -> None:
    if os.isatty(0) and os.isatty(2):
        # This is imported late because prompt_toolkit is slow to load.
        from sojourn_server.cli.board import Board

        return await Board(client, workflow.id, sys.stderr, asks=True).run()
    log = steps.Log(note)
    async with contextlib.aclosing(workflow.follow()) as states:
        async for state in states:
            log.show(state)
            if not until_done and await _needs_someone(client, state):
                break
    return None


async def _needs_someone(client: sojourn.AsyncClient, state: pb.Workflow) -> bool:
    """Says whether the instance cannot go on until someone acts.

    A wait for a provider does not count if it expires, since the provider is then asked again.
    """
    session = await client.get_session(state.id)
    if session.last_seq != state.last_seq:
        return False
    delayed = all(w.HasField("provider") and w.HasField("expire_time") for w in state.waits)
    waiting = session.status == pb.SESSION_STATUS_WAITING and not delayed
    return waiting or session.status == pb.SESSION_STATUS_PAUSED


async def _conclude(client: sojourn.AsyncClient, state: pb.Workflow, as_json: bool) -> None:
    if as_json:
        say_json({"output": json.loads(state.result.output_json or "null"), "workflow": state})
    if state.status == pb.TURN_STATUS_ACTIVE:
        note(f"It has not ended. Go on with: sojourn workflows run --id {state.id}")
        await explain(client, state.id, state.waits)
        raise click.exceptions.Exit(EXIT_WAITING)
    if state.status == pb.TURN_STATUS_FAILED:
        note(f"To go on from what failed: sojourn workflows retry {exact(state.id)}")
    if state.status != pb.TURN_STATUS_COMPLETED:
        raise click.ClickException(
            failure_text(state.result.failure) or "the workflow was cancelled"
        )
    if not as_json:
        _say_output(state)


def _say_output(state: pb.Workflow) -> None:
    value = json.loads(state.result.output_json)
    if isinstance(value, str):
        say(value.removesuffix("\n"))
    else:
        say_json(value)


@workflows.command("list")
@options.metadata_option("A label to match.")
@options.limit_option
@options.json_option
@targeted
async def list_(target: Target, metadata: dict[str, str], limit: int, as_json: bool) -> None:
    """List instances, newest first."""
    async with target.connect("read") as client:
        found = await options.newest(client.list_sessions(workflows=True, metadata=metadata), limit)
    if as_json:
        return say_json(found)
    rows = ((each.id, each.workflow, _standing(each), when(each.update_time)) for each in found)
    return say_table("ID WORKFLOW STATUS UPDATED", rows, empty="No workflows have been run.")


def _standing(session: pb.Session) -> str:
    # The session's last turn may be a message that someone sent it afterwards.
    if session.workflow_status == pb.TURN_STATUS_ACTIVE:
        status = enum_word(pb.SessionStatus, session.status)
        return f"{status} (outage)" if outage_among(session.waits) else status
    return enum_word(pb.TurnStatus, session.workflow_status)


@workflows.command()
@_id_argument
@click.option("-f", "--follow", is_flag=True, help="Go on showing it until it ends.")
@options.json_option
@targeted
async def show(target: Target, workflow_id: str, follow: bool, as_json: bool) -> None:
    """Draw an instance's steps. With --follow and --json, print its state on each change."""
    async with target.connect("read") as client:
        workflow = client.workflow(workflow_id)
        state = await workflow.info()
        if follow and not target.private and state.status == pb.TURN_STATUS_ACTIVE:
            return await _follow(client, workflow, as_json)
        if as_json:
            say_json(state, indent=None if follow else 2)
        else:
            _draw(state, await client.get_session(workflow_id))
    if follow and state.status == pb.TURN_STATUS_ACTIVE:
        note("No server is running, so there is nothing to follow.")
    return None


async def _follow(
    client: sojourn.AsyncClient, workflow: sojourn.AsyncWorkflow, as_json: bool
) -> None:
    if os.isatty(0) and os.isatty(1) and not as_json:
        from sojourn_server.cli.board import Board

        await Board(client, workflow.id, output.stdout, asks=False).run()
    else:
        log = steps.Log(say)
        async for state in workflow.follow():
            say_json(state, indent=None) if as_json else log.show(state)
    if not as_json and (result := (await workflow.info()).result).status:
        status = enum_word(pb.TurnStatus, result.status)
        ending = f"Ended as {status}. {failure_text(result.failure)}"
        say(exact(ending.strip()))


def _draw(state: pb.Workflow, session: pb.Session) -> None:
    say_facts(
        {
            "id": state.id,
            "workflow": state.name,
            "status": _standing(session),
            "steps": steps.tally(state),
            "updated": when(session.update_time),
            "tokens": tokens(session.usage),
        }
    )
    lines = (line for step in steps.notable(state) for line in steps.drawing(step, state.waits))
    say("\n".join(["", *lines]))
    if state.status == pb.TURN_STATUS_COMPLETED:
        say("")
        _say_output(state)


@workflows.command()
@_id_argument
@click.argument("step")
@click.argument("text")
@targeted
async def steer(target: Target, workflow_id: str, step: str, text: str) -> None:
    """Give a step's participant a message."""
    async with acting_on(target, workflow_id) as client:
        await client.workflow(workflow_id).steer(step, text)


@workflows.command()
@_id_argument
@click.argument("step")
@targeted
async def replace(target: Target, workflow_id: str, step: str) -> None:
    """Give a step to a fresh participant."""
    async with acting_on(target, workflow_id) as client:
        await client.workflow(workflow_id).replace(step)


@workflows.command()
@_id_argument
@targeted
async def cancel(target: Target, workflow_id: str) -> None:
    """End an instance, and stop its participants."""
    async with acting_on(target, workflow_id) as client:
        await client.workflow(workflow_id).cancel()
