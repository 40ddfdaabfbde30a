"""`sojourn loops`."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import click
from google.protobuf.json_format import MessageToDict

import sojourn
from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli import options, times
from sojourn_server.cli.narrator import PlainScreen
from sojourn_server.cli.output import brief, say, say_facts, say_json, say_table, write_aside
from sojourn_server.cli.target import Target, open_session, targeted
from sojourn_server.cli.watcher import on_session, seeing_through
from sojourn_server.cli.words import awaited, failure_text, outage_among, outage_facts, tokens, when

_loop_arguments = options.together(
    options.session_argument, click.argument("number", metavar="LOOP", type=int)
)


@click.group(cls=options.ListingGroup)
def loops() -> None:
    """Start and control recurring work. LOOP is a loop's number in its session."""


@loops.command()
@click.argument("text", default="")
@click.option("--workflow", metavar="NAME", default="", help="Run this workflow in place of TEXT.")
@click.option("--input", type=options.parse_json, metavar="JSON", help="The workflow's input.")
@click.option("--every", metavar="DURATION", help="The pause after each run, such as 5m or 1h30m.")
@click.option("--cron", metavar="EXPRESSION", help='A schedule, such as "0 2 * * *" or @daily.')
@click.option("--time-zone", metavar="ZONE", default="", help="For --cron.  [default: UTC]")
@click.option("--on-signal", metavar="KEY", help="Run once for each such signal, and at no time.")
@click.option("--planner", metavar="NAME", help="A Python planner of the config.")
@click.option(
    "--model-planner", nargs=2, metavar="MIN MAX", help="Let the model choose each delay."
)
@click.option("--max-iterations", metavar="N", default=0, help="A limit on runs.")
@click.option("--max-tokens", metavar="N", default=0, help="A limit on tokens.")
@click.option("--max-active-time", metavar="DURATION", help="A limit on time spent working.")
@click.option(
    "--end-time", type=times.moment, metavar="TIME", help="ISO 8601. Local, without an offset."
)
@click.option("--unlimited", is_flag=True, help="Run until it is stopped.")
@click.option("--signal-key", metavar="KEY", default="", help="A signal that also starts a run.")
@click.option("--agent-can-stop", is_flag=True, help="Give the agent a tool that ends the loop.")
@click.option("--fresh-context", is_flag=True, help="Begin each run with an empty context.")
@click.option("--name", default="", help="A name, for people.")
@options.conversation_options
@options.json_option
@targeted
async def start(
    target: Target,
    text: str,
    session_id: str | None,
    agent: str | None,
    owner: str | None,
    model: str | None,
    model_planner: tuple[str, str] | None,
    as_json: bool,
    **spec: Any,
) -> None:
    """Repeat TEXT or a workflow, and print the session's id and the loop's number.

    Give one of --every, --cron, --on-signal, --planner and --model-planner, and a limit or
    --unlimited.
    """
    if bool(text) == bool(spec["workflow"]):
        raise click.UsageError("give either TEXT or --workflow")
    policies = spec["every"], spec["cron"], spec["on_signal"], spec["planner"], model_planner
    if sum(map(bool, policies)) != 1:
        raise click.UsageError(
            "give one of --every, --cron, --on-signal, --planner and --model-planner"
        )
    if model_planner:
        spec["planner"] = sojourn.ModelPlanner(*model_planner)
    async with target.connect("act", model) as client:
        session = await open_session(client, session_id, agent, model, owner)
        async with seeing_through(target, session, PlainScreen(main=write_aside)):
            try:
                number = await session.start_loop(text, model=model, **spec)
            except (sojourn.InvalidArgumentError, sojourn.PermissionDeniedError):
                # The session was created only for this loop, so it should not stay behind.
                if session_id is None:
                    with contextlib.suppress(sojourn.PermissionDeniedError):
                        await session.delete()
                raise
            if as_json:
                say_json({"session_id": session.id, "loop": number})
            else:
                say(f"{session.id} {number}")


@loops.command("list")
@click.argument("session_id", metavar="[SESSION]", required=False)
@options.json_option
@targeted
async def list_(target: Target, session_id: str | None, as_json: bool) -> None:
    """List the live loops of all sessions, or every loop of one."""
    async with target.connect("read") as client:
        if session_id:
            states = [await client.get_session(session_id)]
            found = [(session_id, loop) async for loop in client.session(session_id).loops()]
        else:
            states = [state async for state in client.list_sessions(with_loops=True)]
            found = [(state.id, loop) for state in states for loop in state.loops]
    waits = {state.id: state.waits for state in states}
    if as_json:
        return say_json([{"session_id": id, "loop": loop} for id, loop in found])
    rows = (
        (
            id,
            loop.number,
            enum_word(pb.LoopStatus, loop.status),
            loop.iterations,
            _next(loop) or _next_try(loop, waits[id]) or "-",
            brief(loop.spec.name or loop.spec.workflow or loop.spec.input.text, 60),
        )
        for id, loop in found
    )
    return say_table("SESSION LOOP STATUS RUNS NEXT TASK", rows, empty="No loops.")


def _next(loop: pb.Loop) -> str:
    return awaited(loop.plan, loop.spec.signal_key) if loop.status == pb.LOOP_STATUS_WAITING else ""


def _own(loop: pb.Loop, waits: Iterable[pb.Wait]) -> list[pb.Wait]:
    return [wait for wait in waits if wait.turn == loop.turn]


def _next_try(loop: pb.Loop, waits: Iterable[pb.Wait]) -> str:
    wait = outage_among(_own(loop, waits))
    return f"{when(wait.expire_time)} (outage)" if wait else ""


def _policy(spec: pb.LoopSpec) -> str:
    match spec.WhichOneof("policy"):
        case "every":
            return f"every {spec.every.ToJsonString()}"
        case "cron":
            return f"cron {spec.cron.expression} ({spec.cron.time_zone or 'UTC'})"
        case "on_signal":
            return f"on the signal {spec.on_signal}"
        case "model_planner":
            return "the model"
    return f"planner {spec.planner}"


@loops.command()
@_loop_arguments
@options.json_option
@targeted
async def show(target: Target, session_id: str, number: int, as_json: bool) -> None:
    """Show a loop."""
    async with target.connect("read") as client:
        found = {loop.number: loop async for loop in client.session(session_id).loops()}
        waits = (await client.get_session(session_id)).waits
    if (loop := found.get(number)) is None:
        raise click.ClickException(f"the session {session_id} has no loop {number}")
    if as_json:
        return say_json(loop)
    limits = MessageToDict(loop.spec.limits, preserving_proto_field_name=True)
    return say_facts(
        {
            "loop": loop.number,
            "name": loop.spec.name,
            "status": enum_word(pb.LoopStatus, loop.status),
            "workflow": loop.spec.workflow,
            "input" if loop.spec.workflow else "text": loop.spec.input.text,
            "context": "fresh for each run" if loop.spec.fresh_context else "",
            "schedule": _policy(loop.spec),
            "limits": ", ".join(f"{name}={value}" for name, value in limits.items()),
            "runs": str(loop.iterations),
            "next": _next(loop),
            "reason": loop.reason or loop.plan.reason,
            "output": loop.plan.output_json,
            **outage_facts(_own(loop, waits)),
            "failure": failure_text(loop.failure),
            "signals": ", ".join(signal.key for signal in loop.signals),
            "tokens": tokens(loop.usage),
            "revision": loop.revision,
        }
    )


@loops.command()
@options.session_argument
@click.argument("key")
@click.argument("payload", type=options.parse_json, required=False)
@click.option("--loop", "number", metavar="LOOP", default=0, help="Only this loop.")
@on_session
async def signal(session: sojourn.AsyncSession, key: str, payload: Any, number: int) -> None:
    """Wake the loops that wait for KEY, with a JSON PAYLOAD."""
    await session.signal(key, payload, loop=number)


def _add_control(name: str, control: Callable[..., Awaitable[None]]) -> click.Command:
    @loops.command(name, help=control.__doc__)
    @_loop_arguments
    @click.option("--revision", metavar="N", default=0, help="Refuse at any other revision.")
    @on_session
    async def command(session: sojourn.AsyncSession, number: int, **given: Any) -> None:
        await control(session, number, **given)

    return command


_add_control("pause", sojourn.AsyncSession.pause_loop)
_add_control("resume", sojourn.AsyncSession.resume_loop)
_add_control("run", sojourn.AsyncSession.run_loop)
_add_control("retry", sojourn.AsyncSession.retry_loop)
click.option("--reason", default="", help="Why, for the journal.")(
    _add_control("stop", sojourn.AsyncSession.stop_loop)
)
