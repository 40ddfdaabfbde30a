"""A session's methods. They are written once, here, and `sojourn.Session` blocks on them."""

import dataclasses
from collections.abc import Mapping
from typing import Unpack

from sojourn import v1 as pb
from sojourn._chat import ChatReply, run_command, unescape_slash
from sojourn._messages import (
    AgentOptions,
    Attachments,
    TurnOptions,
    agent_spec,
    new_id,
    turn_options,
    user_input,
)
from sojourn._session.journal import Journal
from sojourn._session.loops import Loops
from sojourn._session.turns import Turns
from sojourn._session.waits import Waits
from sojourn._tools import Tools, by_name, definitions


class AsyncSession(Turns, Waits, Journal, Loops):
    """A conversation on the server, from `AsyncClient.session`. It needs no closing."""

    def __repr__(self) -> str:
        return f"AsyncSession({self.id!r})"

    async def chat(self, text: str) -> ChatReply:
        """Runs a slash command, or else sends the text as `call` does. "//" sends one slash.

        After /new and /fork this object stands for the new session.
        """
        if answer := await self.slash(text):
            return answer
        reply = await self.call(unescape_slash(text))
        return ChatReply(reply.text, self.id, reply=reply)

    async def slash(self, text: str) -> ChatReply | None:
        """Runs a slash command as `chat` does. Other text gives None, and nothing is sent."""
        return await run_command(self, text)

    async def update(self, **options: Unpack[AgentOptions]) -> None:
        """Changes the model or other settings from the next model call on. The history stays."""
        agent = agent_spec(options)
        if agent.name:  # A named agent starts from the config again, which has no client tools.
            agent.client_tools.extend(definitions(self._remote.tools))
        await self._remote.submit(update_agent=pb.UpdateAgentCommand(agent=agent))
        if agent.name or agent.HasField("output_schema_json"):
            self._output = options.get("output")

    async def set_tools(self, tools: Tools) -> None:
        """Replaces the session's client tools with these functions."""
        named = by_name(tools)
        replacement = pb.SetClientToolsCommand(tools=definitions(named))
        await self._remote.submit(set_client_tools=replacement)
        self._remote.tools = named

    async def tools(self) -> list[pb.ToolDefinition]:
        """All the tools that the model would be offered next."""
        return list((await self._remote.ask("ListTools")).tools)

    async def preview_request(
        self,
        text: str | None = None,
        *,
        attachments: Attachments = (),
        **options: Unpack[TurnOptions],
    ) -> pb.PreviewRequestResponse:
        """For debugging: the request that the model would be sent next, or after this message."""
        said = None if text is None else user_input(text, attachments)
        preview: pb.PreviewRequestResponse = await self._remote.ask(
            "PreviewRequest", input=said, options=turn_options(options)
        )
        return preview

    async def fork(
        self,
        at: int | str | None = None,
        *,
        id: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> "AsyncSession":
        """Copies the session up to a position or an anchor, or whole, with its client tools."""
        point = {"anchor" if isinstance(at, str) else "seq": at}
        forked = await self._remote.ask(
            "ForkSession", new_session_id=id or new_id(), metadata=metadata, **point
        )
        return AsyncSession(dataclasses.replace(self._remote, id=forked.session.id), self._output)

    async def delete(self) -> None:
        """Stops the session's work and erases all that it stored."""
        await self._remote.delete()
