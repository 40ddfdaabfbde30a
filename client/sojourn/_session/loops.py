"""Recurring work. A control with a `revision` is refused unless the loop is at that revision."""

import datetime
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Unpack

from google.protobuf import timestamp_pb2

from sojourn import v1 as pb
from sojourn._errors import invalid
from sojourn._messages import (
    Attachments,
    JsonSchema,
    TurnOptions,
    build,
    duration,
    optional_json,
    turn_options,
    user_input,
)
from sojourn._session.base import SessionBase
from sojourn.durations import Duration


@dataclass(frozen=True)
class ModelPlanner:
    """Lets the model choose each delay of a loop, within inclusive bounds in whole seconds."""

    min_delay: Duration | None = None
    max_delay: Duration | None = None
    max_output_tokens: int = 0


class Loops(SessionBase):
    async def start_loop(
        self,
        text: str = "",
        *,
        workflow: str = "",
        input: Any = None,
        every: Duration | None = None,
        cron: str | None = None,
        time_zone: str = "",
        planner: ModelPlanner | str | None = None,
        on_signal: str | None = None,
        unlimited: bool = False,
        max_iterations: int = 0,
        max_tokens: int = 0,
        max_active_time: Duration | None = None,
        end_time: datetime.datetime | None = None,
        signal_key: str = "",
        agent_can_stop: bool = False,
        fresh_context: bool = False,
        name: str = "",
        attachments: Attachments = (),
        output: type[Any] | JsonSchema | None = None,
        command_id: str | None = None,
        **options: Unpack[TurnOptions],
    ) -> int:
        """Starts a loop and returns its number.

        Each iteration sends `text` to the agent, or runs `workflow` on any JSON value as `input`.
        Give one of `every`, `cron`, `on_signal` and `planner`, which is a ModelPlanner or the name
        of a Python planner in the server's config. Give a limit, or `unlimited`. A duration is a
        number of seconds, a timedelta, or text such as "5m".
        """
        if workflow and text:
            raise invalid("a loop takes text or a workflow, whose input goes in `input`")
        if input is not None and not workflow:
            raise invalid("input goes with workflow only")
        limits = build(
            pb.LoopLimits,
            unlimited=unlimited,
            max_iterations=max_iterations,
            max_tokens=max_tokens,
            max_active_time=duration("max_active_time", max_active_time),
            end_time=_timestamp(end_time),
        )
        spec = build(
            pb.LoopSpec,
            name=name,
            input=user_input(text or optional_json("input", input), attachments),
            workflow=workflow,
            fresh_context=fresh_context,
            options=turn_options(options, output),
            limits=limits,
            signal_key=signal_key,
            agent_can_stop=agent_can_stop,
            **_policy(every, cron, time_zone, planner, on_signal),
        )
        ack = await self._remote.submit(command_id, start_loop=pb.StartLoopCommand(spec=spec))
        return ack.loop

    def loops(self) -> AsyncIterator[pb.Loop]:
        """Yields the session's loops by number, including those that have ended."""
        return self._remote.pages("ListLoops", "loops")

    async def pause_loop(self, loop: int, *, revision: int = 0) -> None:
        """Lets a running iteration finish and starts no more."""
        pause = build(pb.PauseLoopCommand, loop=loop, revision=revision)
        await self._remote.submit(pause_loop=pause)

    async def resume_loop(self, loop: int, *, revision: int = 0) -> None:
        """Goes on after a pause. Times missed meanwhile collapse into one iteration."""
        resume = build(pb.ResumeLoopCommand, loop=loop, revision=revision)
        await self._remote.submit(resume_loop=resume)

    async def stop_loop(self, loop: int, *, reason: str = "", revision: int = 0) -> None:
        """Ends a loop and cancels its iteration."""
        stop = build(pb.StopLoopCommand, loop=loop, revision=revision, reason=reason)
        await self._remote.submit(stop_loop=stop)

    async def run_loop(self, loop: int, *, revision: int = 0) -> None:
        """Starts a waiting loop's next iteration now."""
        await self._remote.submit(run_loop=build(pb.RunLoopCommand, loop=loop, revision=revision))

    async def retry_loop(self, loop: int, *, revision: int = 0) -> None:
        """Tries again what interrupted a loop."""
        retry = build(pb.RetryLoopCommand, loop=loop, revision=revision)
        await self._remote.submit(retry_loop=retry)

    async def signal(
        self, key: str, payload: Any = None, *, loop: int = 0, command_id: str | None = None
    ) -> None:
        """Wakes the loops that wait for this key, or the one named, with a JSON payload."""
        payload_json = optional_json("payload", payload)
        signal = build(pb.SignalCommand, key=key, payload_json=payload_json, loop=loop)
        await self._remote.submit(command_id, signal=signal)


def _policy(
    every: Duration | None,
    cron: str | None,
    time_zone: str,
    planner: ModelPlanner | str | None,
    on_signal: str | None,
) -> dict[str, Any]:
    if [every, cron, planner, on_signal].count(None) != 3:
        raise invalid("a loop needs exactly one of every, cron, on_signal and planner")
    if cron is not None:
        return {"cron": build(pb.Cron, expression=cron, time_zone=time_zone)}
    if time_zone:
        raise invalid("time_zone goes with cron only")
    if not isinstance(planner, ModelPlanner):
        return {"every": duration("every", every), "planner": planner, "on_signal": on_signal}
    bounds = build(
        pb.ModelPlanner,
        min_delay=duration("min_delay", planner.min_delay),
        max_delay=duration("max_delay", planner.max_delay),
        max_output_tokens=planner.max_output_tokens,
    )
    return {"model_planner": bounds}


def _timestamp(end_time: datetime.datetime | None) -> timestamp_pb2.Timestamp | None:
    if end_time is None:
        return None
    if end_time.utcoffset() is None:
        raise invalid("end_time needs a time zone")
    stamp = timestamp_pb2.Timestamp()
    stamp.FromDatetime(end_time)
    return stamp
