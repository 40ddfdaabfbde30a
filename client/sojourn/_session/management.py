"""Changing, inspecting, copying and deleting a session."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, Self, Unpack

from sojourn import v1 as pb
from sojourn._errors import invalid
from sojourn._messages import (
    AgentOptions,
    Attachments,
    TurnOptions,
    agent_spec,
    build,
    listed,
    new_id,
    turn_options,
    user_input,
)
from sojourn._session.base import SessionBase
from sojourn._tools import Tools, by_name, definitions

_RATINGS = {None: pb.RATING_UNSPECIFIED, "good": pb.RATING_GOOD, "bad": pb.RATING_BAD}


class Management(SessionBase):
    async def update(
        self,
        *,
        lift_restrictions: bool = False,
        reset: Sequence[str] = (),
        keep_overrides: bool = False,
        dry_run: bool = False,
        **options: Unpack[AgentOptions],
    ) -> bool | None:
        """Changes the model or other settings from the next model call on. The history stays.

        Tools, providers, limits and a budget that were taken away stay so, even with a new `agent`.
        Set one to replace it, or give them all back with `lift_restrictions`.

        A setting stays when the config changes, until `reset` names it, as in `reset=["model"]`.
        Naming an `agent` drops them all, unless `keep_overrides` is set.

        With `dry_run` it only raises what the update would, or says whether it changes anything.
        """
        agent = agent_spec(options)
        # Naming an agent resets the spec to the config's, which has no client tools.
        if afresh := bool(agent.name and not keep_overrides):
            agent.client_tools.extend(definitions(self._remote.tools))
        update = build(
            pb.UpdateAgentCommand,
            agent=agent,
            lift_restrictions=lift_restrictions,
            reset=listed("reset", reset),
            keep_overrides=keep_overrides,
        )
        if dry_run:
            return bool((await self._remote.ask("PreviewUpdate", update=update)).changes)
        await self._remote.submit(update_agent=update)
        if afresh or agent.HasField("output_schema_json") or "output_schema" in update.reset:
            self._output = options.get("output")
        return None

    async def annotate(
        self, changes: Mapping[str, str | None] | None = None, /, **more: str | None
    ) -> None:
        """Sets annotations, as in `annotate(title="Refund")`. None removes one. Others stay."""
        changes = {**(changes or {}), **more}
        values = {key: value for key, value in changes.items() if value is not None}
        remove = [key for key in changes if key not in values]
        await self._remote.submit(annotate=build(pb.AnnotateCommand, values=values, remove=remove))

    async def set_owner(self, owner: str) -> None:
        """Gives a session that is nobody's to an end user, for good, with all that it holds."""
        await self._remote.submit(set_owner=build(pb.SetOwnerCommand, owner=owner))

    async def give_feedback(
        self, turn: int, rating: Literal["good", "bad"] | None = None, *, comment: str = ""
    ) -> None:
        """Rates a turn or comments on it, in place of the earlier feedback. `turns` shows it."""
        if rating not in _RATINGS or not (rating or comment):
            raise invalid('feedback needs the rating "good" or "bad", or else only a comment')
        given = build(pb.FeedbackCommand, turn=turn, rating=_RATINGS[rating], comment=comment)
        await self._remote.submit(feedback=given)

    async def withdraw_feedback(self, turn: int) -> None:
        """Takes back the feedback on a turn."""
        await self._remote.submit(feedback=build(pb.FeedbackCommand, turn=turn))

    async def set_tools(self, tools: Tools) -> None:
        """Replaces the session's client tools with these functions."""
        named = by_name(tools)
        replacement = pb.SetClientToolsCommand(tools=definitions(named))
        await self._remote.submit(set_client_tools=replacement)
        self._remote.tools = named

    async def tools(self) -> list[pb.ToolDefinition]:
        """Returns all the tools that the model would be offered next."""
        return list((await self._remote.ask("ListTools")).tools)

    async def preview_request(
        self,
        text: str | None = None,
        *,
        attachments: Attachments = (),
        **options: Unpack[TurnOptions],
    ) -> pb.PreviewRequestResponse:
        """Returns the request that the model would be sent next, or after this message."""
        said = None if text is None else user_input(text, attachments)
        preview: pb.PreviewRequestResponse = await self._remote.ask(
            "PreviewRequest", input=said, options=turn_options(options)
        )
        return preview

    async def model_request(self, seq: int, *, number: int | None = None) -> pb.ModelRequest:
        """Returns what the model was sent for the reply, summary, plan or verdict at a position.

        `exact` says whether `body` has the very bytes, and `gaps` why not. A call that took
        several requests gives its last, unless `number` names another, counted from 1.
        """
        return await self._remote.model_request(seq, number)

    async def fork(
        self,
        at: int | str | None = None,
        *,
        id: str | None = None,
        metadata: Mapping[str, str] | None = None,
        owner: str | None = None,
    ) -> Self:
        """Copies the session up to a position or an anchor, or whole, with its client tools.

        The copy has the same owner. Only that of a session with none can be given an `owner`.
        """
        if owner == "":
            raise invalid("an owner cannot be empty: leave it out to keep the session's")
        point = {"anchor" if isinstance(at, str) else "seq": at}
        forked = await self._remote.ask(
            "ForkSession", new_session_id=id or new_id(), metadata=metadata, owner=owner, **point
        )
        return type(self)(dataclasses.replace(self._remote, id=forked.session.id), self._output)

    async def delete(self) -> None:
        """Stops the session's work and erases all that it stored."""
        await self._remote.delete()
