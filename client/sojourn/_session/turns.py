"""Sending, following and redirecting turns."""

from collections.abc import AsyncIterator
from typing import Any, Unpack, cast

from sojourn import v1 as pb
from sojourn._messages import (
    Attachments,
    JsonSchema,
    Secrets,
    TurnOptions,
    build,
    secret_values,
    turn_options,
    user_input,
)
from sojourn._remote import command
from sojourn._reply import Reply, T
from sojourn._session.base import SessionBase
from sojourn._turn import AsyncStream, Follower, FollowOptions, OutcomeFollower

_FOLLOWING = FollowOptions.__optional_keys__


class CallOptions(TurnOptions, FollowOptions, total=False):
    """The settings of a turn, and how to wait for it."""


class Turns(SessionBase):
    async def call(
        self,
        text: str,
        *,
        attachments: Attachments = (),
        output: type[T] | JsonSchema | None = None,
        only_if_idle: bool = False,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[CallOptions],
    ) -> Reply[T]:
        """Sends a message and returns the reply, running client tools meanwhile.

        A failed turn raises TurnFailedError. Where the session stops for a review, a pause or
        anything else that this client cannot give, the reply is not `done` and lists the `waits`:
        answer them, then `wait`. With `until_done` the call waits for someone else to answer.

        While the model's provider is down or busy, the call keeps waiting. `on_outage` is given
        the wait after each failed try, and `on_progress` the progress of tools: see FollowOptions.

        `attachments` are paths or `pb.Attachment`s. `output` is a Pydantic model or a JSON Schema
        for `Reply.output`. After `timeout`, DeadlineExceededError is raised, and the turn
        goes on. `only_if_idle` refuses instead of queueing. A repeat with the same `command_id`,
        from any process, gets the first turn's reply. `secrets` are for the turn's tools, and are
        never stored.
        """
        settings, following = split_options(options)
        send = command(
            command_id, secrets, send=_send(text, attachments, output, only_if_idle, settings)
        )
        return await self._stream(send, 0, output, following).finish()

    def stream(
        self,
        text: str,
        *,
        attachments: Attachments = (),
        output: type[T] | JsonSchema | None = None,
        only_if_idle: bool = False,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[CallOptions],
    ) -> AsyncStream[T]:
        """Works like `call`, but yields the text as it comes. The stream then has the `reply`."""
        settings, following = split_options(options)
        send = command(
            command_id, secrets, send=_send(text, attachments, output, only_if_idle, settings)
        )
        return self._stream(send, 0, output, following)

    async def cast(
        self,
        text: str,
        *,
        attachments: Attachments = (),
        output: type[Any] | JsonSchema | None = None,
        only_if_idle: bool = False,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[TurnOptions],
    ) -> int:
        """Sends a message and returns its turn's number as soon as it is on disk.

        Client tools run only while `call`, `stream`, `wait`, `follow` or `updates` is being read.
        """
        send = _send(text, attachments, output, only_if_idle, options)
        return (await self._remote.submit(command_id, secrets=secrets, send=send)).turn

    async def wait(
        self,
        turn: int | None = None,
        *,
        output: type[T] | None = None,
        secrets: Secrets = None,
        **options: Unpack[FollowOptions],
    ) -> Reply[T]:
        """Works like `call`, for a turn that was sent earlier and may have ended.

        The default is the latest turn. `secrets` are given to a call of it that waits for them.
        """
        return await self._stream(None, turn or 0, output, options, secrets).finish()

    def follow(
        self,
        turn: int | None = None,
        *,
        output: type[T] | None = None,
        secrets: Secrets = None,
        **options: Unpack[FollowOptions],
    ) -> AsyncStream[T]:
        """Works like `wait`, but yields the text, from the start of the model's present reply."""
        return self._stream(None, turn or 0, output, options, secrets)

    async def retry(
        self,
        turn: int | None = None,
        *,
        output: type[T] | None = None,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[FollowOptions],
    ) -> Reply[T]:
        """Goes on from the last turn, which must have failed, and returns the reply like `call`.

        That makes a new turn, which repeats neither the message nor any tool call. A turn that
        waits out an outage asks its model again now. With `turn`, any other turn is refused.
        """
        stream = self.stream_retry(
            turn, output=output, command_id=command_id, secrets=secrets, **options
        )
        return await stream.finish()

    def stream_retry(
        self,
        turn: int | None = None,
        *,
        output: type[T] | None = None,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[FollowOptions],
    ) -> AsyncStream[T]:
        """Works like `retry`, but yields the text as it comes."""
        retry = command(command_id, secrets, retry=build(pb.RetryCommand, turn=turn or 0))
        return self._stream(retry, 0, output, options)

    async def cast_retry(
        self, turn: int | None = None, *, command_id: str | None = None, secrets: Secrets = None
    ) -> int:
        """Works like `retry`, but returns the number of the turn that goes on, without waiting."""
        retry = build(pb.RetryCommand, turn=turn or 0)
        return (await self._remote.submit(command_id, secrets=secrets, retry=retry)).turn

    async def outcome(
        self,
        call: pb.ToolCall | str | None = None,
        *,
        output: type[T] | None = None,
        **options: Unpack[FollowOptions],
    ) -> Reply[T]:
        """Waits for a background call to end, and then like `wait` for the model's reply to that.

        The default is the latest call that went to the background. It may have ended already.
        """
        call_id = call.id if isinstance(call, pb.ToolCall) else call or ""
        output = self._output if output is None else output
        follower = OutcomeFollower(self._remote, call_id, output, options)
        return await AsyncStream[T](follower).finish()

    def _stream(
        self,
        send: pb.Command | None,
        turn: int,
        output: Any,
        options: FollowOptions,
        secrets: Secrets = None,
    ) -> AsyncStream[Any]:
        build(pb.Event, turn=turn)  # Building a message checks that `turn` is a valid turn number.
        output = self._output if output is None else output
        follower = Follower(self._remote, send, turn, output, options)
        follower.secrets = secret_values(secrets) or follower.secrets
        return AsyncStream(follower)

    async def steer(
        self,
        text: str,
        *,
        attachments: Attachments = (),
        turn: int | None = None,
        after_step: bool = False,
        command_id: str | None = None,
        secrets: Secrets = None,
    ) -> int:
        """Adds a message to the active turn, or starts a turn, and returns the turn's number.

        The reply being streamed is cut and kept, unless `after_step` is set. With `turn`, it is
        refused unless that turn is the active one.
        """
        said = user_input(text, attachments)
        steer = build(pb.SteerCommand, input=said, turn=turn or 0, after_step=after_step)
        return (await self._remote.submit(command_id, secrets=secrets, steer=steer)).turn

    async def cancel(self, turn: int | None = None, *, clear_queue: bool = False) -> None:
        """Ends the active turn, or the one named. Text that was streamed is kept."""
        cancel = build(pb.CancelCommand, turn=turn or 0, clear_queue=clear_queue)
        await self._remote.submit(cancel=cancel)

    async def cancel_call(self, call: pb.ToolCall | str) -> None:
        """Ends one of `info().background_calls`, which neither `cancel` nor `steer` touches."""
        call_id = call if isinstance(call, str) else call.id
        await self._remote.submit(cancel_call=build(pb.CancelCallCommand, call_id=call_id))

    async def pause(self) -> None:
        """Lets running model and tool calls finish and starts no more. Messages queue meanwhile."""
        await self._remote.submit(pause=pb.PauseCommand())

    async def resume(self) -> None:
        """Goes on after a pause, or past one checkpoint."""
        await self._remote.submit(resume=pb.ResumeCommand())

    async def info(self) -> pb.Session:
        """Returns the session's status, active turn, queue, waits, usage, loops and spec."""
        return await self._remote.state()

    async def active_turn(self) -> int | None:
        """Returns the number of the turn that has started and not ended, if there is one."""
        return (await self.info()).active_turn or None

    async def outage(self) -> pb.Wait | None:
        """Returns the wait of a turn whose model's provider is down or busy, between its tries."""
        return next((wait for wait in (await self.info()).waits if wait.HasField("outage")), None)

    async def queue(self) -> list[int]:
        """Returns the numbers of the turns behind the active one, in order."""
        return list((await self.info()).queued_turns)

    def turns(self) -> AsyncIterator[pb.Turn]:
        """Yields every turn in order, with its input and result."""
        return self._remote.pages("ListTurns", "turns")


def split_options(options: CallOptions) -> tuple[TurnOptions, FollowOptions]:
    settings = dict(options)
    following = {name: settings.pop(name) for name in options if name in _FOLLOWING}
    return cast("TurnOptions", settings), cast("FollowOptions", following)


def _send(
    text: str, attachments: Attachments, output: Any, only_if_idle: bool, options: TurnOptions
) -> pb.SendCommand:
    return pb.SendCommand(
        input=user_input(text, attachments),
        options=turn_options(options, output),
        only_if_idle=only_if_idle,
    )
