"""Taking turns back, and putting others in their place."""

from typing import Any, Unpack

from sojourn import v1 as pb
from sojourn._errors import invalid
from sojourn._messages import (
    Attachments,
    JsonSchema,
    Secrets,
    TurnOptions,
    build,
    turn_options,
    user_input,
)
from sojourn._remote import command
from sojourn._reply import Reply, T
from sojourn._session.turns import CallOptions, Turns, split_options
from sojourn._turn import AsyncStream


class Rewinds(Turns):
    async def rewind(self, turn: int | None = None, *, command_id: str | None = None) -> int:
        """Takes back a turn and all later ones, and returns the number of the first.

        The default is the last turn that is not rewound yet. Those that are open are cancelled.
        The journal and the usage stay, and the model is told of the tool calls that have run.
        """
        return (await self._remote.submit(command_id, rewind=_rewind(turn))).turn

    async def edit(
        self,
        text: str,
        *,
        turn: int | None = None,
        attachments: Attachments = (),
        output: type[T] | JsonSchema | None = None,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[CallOptions],
    ) -> Reply[T]:
        """Rewinds a turn and sends this message in its place, as one command. See `call`.

        The new turn has the old one's options, apart from those given. To keep the old message's
        files, pass its `input.attachments`.
        """
        said = user_input(text, attachments)
        return await self._replace(turn, said, output, command_id, secrets, options).finish()

    def stream_edit(
        self,
        text: str,
        *,
        turn: int | None = None,
        attachments: Attachments = (),
        output: type[T] | JsonSchema | None = None,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[CallOptions],
    ) -> AsyncStream[T]:
        """Works like `edit`, but yields the text as it comes."""
        said = user_input(text, attachments)
        return self._replace(turn, said, output, command_id, secrets, options)

    async def cast_edit(
        self,
        text: str,
        *,
        turn: int | None = None,
        attachments: Attachments = (),
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[TurnOptions],
    ) -> int:
        """Works like `edit`, but returns the new turn's number without waiting."""
        rewind = _replacement(turn, user_input(text, attachments), turn_options(options))
        return (await self._remote.submit(command_id, secrets=secrets, rewind=rewind)).turn

    async def regenerate(
        self,
        turn: int | None = None,
        *,
        output: type[T] | JsonSchema | None = None,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[CallOptions],
    ) -> Reply[T]:
        """Works like `edit`, with the turn's own message and files."""
        return await self._replace(turn, None, output, command_id, secrets, options).finish()

    def stream_regenerate(
        self,
        turn: int | None = None,
        *,
        output: type[T] | JsonSchema | None = None,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[CallOptions],
    ) -> AsyncStream[T]:
        """Works like `regenerate`, but yields the text as it comes."""
        return self._replace(turn, None, output, command_id, secrets, options)

    async def cast_regenerate(
        self,
        turn: int | None = None,
        *,
        command_id: str | None = None,
        secrets: Secrets = None,
        **options: Unpack[TurnOptions],
    ) -> int:
        """Works like `regenerate`, but returns the new turn's number without waiting."""
        rewind = _replacement(turn, None, turn_options(options))
        return (await self._remote.submit(command_id, secrets=secrets, rewind=rewind)).turn

    def _replace(
        self,
        turn: int | None,
        said: pb.Input | None,
        output: Any,
        command_id: str | None,
        secrets: Secrets,
        options: CallOptions,
    ) -> AsyncStream[Any]:
        settings, following = split_options(options)
        rewind = _replacement(turn, said, turn_options(settings, output))
        return self._stream(command(command_id, secrets, rewind=rewind), 0, output, following)


def _rewind(turn: int | None, **fields: Any) -> pb.RewindCommand:
    if turn == 0:
        raise invalid("turns count from 1: leave the number out for the last turn")
    return build(pb.RewindCommand, turn=turn or 0, **fields)


def _replacement(
    turn: int | None, said: pb.Input | None, options: pb.TurnOptions | None
) -> pb.RewindCommand:
    if said is None:
        return _rewind(turn, regenerate=True, options=options)
    return _rewind(turn, input=said, options=options)
