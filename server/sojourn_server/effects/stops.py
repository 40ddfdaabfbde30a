"""Finds the messages that a provider's safety rules have stopped.

Each probe is shaped like the session's next request: what would stay of the conversation, and then
a harmless message. It goes to the model that stopped, and its reply is thrown away.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.core.context.messages import Message
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.models import ModelError
from sojourn_server.models.evidence import MAX_PROBES


class StopSearch:
    def __init__(
        self,
        call: ModelCall,
        model: str,
        messages: Mapping[int, Message],
        passes_without: Callable[[Collection[int]], Awaitable[bool]],
    ) -> None:
        self._passes_without = passes_without
        self._refused_before = call.refused_before
        self._probes = 0
        self._proven_guilty: list[int] = []
        self._all = [seq for seq in messages if seq not in call.selection.erased]
        replies = (seq for seq in self._all if isinstance(messages[seq], pb.AssistantMessage))
        last_reply, unproven = max(replies, default=0), set(call.unproven)
        # A reply that was stopped has answered nothing, so the results before it count too.
        self._unanswered = [
            seq
            for seq in self._all
            if seq in unproven or (seq > last_reply and isinstance(messages[seq], pb.ToolResult))
        ]
        newest = [seq for seq in self._unanswered if seq >= call.newest_message]
        self._message = newest if newest == [call.newest_message] else []
        """The user's message, where that is all that the turn has added."""
        before = [seq for seq in self._all if seq not in self._message]
        last = messages[max(before)] if before else None
        self._rest_has_passed = last is None or (
            isinstance(last, pb.AssistantMessage) and last.model == model
        )
        """Whether this model has just answered all the rest, with no summary made since."""

    async def culprits(self) -> list[int]:
        """Gives none where it was only the reply that was stopped."""
        try:
            return await self._search()
        except ModelError:
            # Whatever stays is looked into again if the next request is stopped too.
            return self._message

    async def _search(self) -> list[int]:
        message = self._message
        unanswered = suspects = [seq for seq in self._unanswered if seq not in message]
        if message and self._rest_has_passed and not self._refused_before:
            return message
        if await self._passes(message):
            # Two stops that no probe repeats suggest that the model keeps taking up the first task.
            stuck = message and unanswered and self._refused_before and await self._passes([])
            return [*unanswered, *message] if stuck else message
        if not unanswered or not await self._passes([*unanswered, *message]):
            if not await self._passes(self._all):
                return message
            suspects = [seq for seq in self._all if seq not in message]
        out = {*suspects, *message}
        await self._readmit(suspects, out)
        if message:
            await self._readmit(message, out, refused=False)
        if self._probes >= MAX_PROBES:
            # What the model has answered before is never withdrawn on suspicion alone.
            out &= {*self._unanswered, *self._proven_guilty}
        return [seq for seq in self._all if seq in out]

    async def _readmit(self, group: Sequence[int], out: set[int], *, refused: bool = True) -> None:
        """Takes back as much as passes, oldest first. That also finds what is refused together."""
        if self._probes >= MAX_PROBES:
            return
        if not refused and await self._passes(out.difference(group)):
            out.difference_update(group)
        elif len(group) == 1:
            self._proven_guilty += group
        elif group:
            middle = len(group) // 2
            await self._readmit(group[:middle], out, refused=False)
            await self._readmit(group[middle:], out, refused=False)

    async def _passes(self, without: Collection[int]) -> bool:
        self._probes += 1
        return await self._passes_without(without)
