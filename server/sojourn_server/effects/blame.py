"""Finds out what a provider refuses in a conversation, by sending it parts of that.

Messages that are refused on their own are at fault. If no part is refused, the size is. Nothing is
withdrawn until a request without it has succeeded. `stops.py` looks into safety stops.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.core.context.messages import Message, filler, isolated, withdrawn
from sojourn_server.core.context.prompt import Entry, Prompt
from sojourn_server.core.effects import Failed
from sojourn_server.core.turn.failures import Refused
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.turn.state import POLICY_REASON
from sojourn_server.effects.stops import StopSearch
from sojourn_server.errors import Code
from sojourn_server.models import (
    Models,
    Overflow,
    PolicyStop,
    Rejected,
    Truncated,
)
from sojourn_server.models.evidence import PROBE, Search
from sojourn_server.text import shorten


class Inquiry:
    def __init__(
        self,
        models: Models,
        call: ModelCall,
        prompt: Prompt,
        entries: Mapping[int, Entry],
    ) -> None:
        self._models = models
        self._call = call
        self._prompt = prompt
        self._messages = {seq: entry.message for seq, entry in entries.items()}
        self._suspects = [seq for seq in call.unproven if seq in entries]
        self._earlier = [seq for seq in self._suspects if seq < call.newest_message]
        self._model = prompt.profile.model
        self._refusal: Rejected | None = None

    async def after(self, error: Rejected) -> Refused | Failed:
        self._model, self._refusal, failure = error.model, error, error.failure
        if isinstance(error, PolicyStop):
            return await self._after_stop(failure)
        if isinstance(error, Truncated) and self._suspects and not self._call.may_compact:
            # Such a server takes any request, so no probe could confirm what is too large.
            return self._refused(failure, self._suspects, pb.WITHDRAWAL_PART)
        known_size = isinstance(error, Overflow)
        # If a probe with all of it passes, then probes with less of it can prove nothing.
        provable = known_size or not await self._accepts(self._messages.values())
        if provable and not known_size and (refused := await self._content(failure)):
            return refused
        if provable and not self._call.may_compact:
            # No summary has helped, so what earlier turns left unanswered goes, or else all that.
            earlier = self._earlier
            for seqs in (earlier, self._suspects) if earlier != self._suspects else (earlier,):
                if refused := await self._confirmed(failure, seqs):
                    return refused
        window = error.window if isinstance(error, Overflow) else 0
        return Failed(failure, overflow=True, window=window)

    async def after_refusing(self, reply: pb.AssistantMessage) -> Refused:
        """The provider answered with a refusal, or its filter cut the reply."""
        self._model, why = reply.model, shorten(reply.refusal or reply.text, 500)
        message = f"{reply.model} refused to answer" + (f": {why}" if why else ".")
        failure = pb.Failure(code=Code.PERMISSION_DENIED, reason=POLICY_REASON, message=message)
        failure.provider_request_id = reply.provider_request_id
        refused = await self._after_stop(failure)
        return refused if refused.goes_on else replace(refused, reply=reply)

    async def _after_stop(self, failure: pb.Failure) -> Refused:
        call = self._call
        seqs = await StopSearch(call, self._model, self._messages, self._passes_without).culprits()
        # The message after a stop must work, if all that is refused was there before it.
        earlier = bool(seqs) and call.newest_message not in seqs
        refused = self._refused(failure, seqs, pb.WITHDRAWAL_WHOLE)
        return replace(refused, goes_on=call.refused_before and earlier)

    async def _passes_without(self, seqs: Collection[int]) -> bool:
        """The reply is not cut short, since a filter of replies must have its chance too."""
        messages = [*self._without(set(seqs), whole=True), pb.Input(text=PROBE)]
        probe = replace(self._prompt, entries=[Entry(message) for message in messages])
        probe.profile = pb.Profile(model=self._model)
        if most := self._prompt.profile.max_output_tokens:
            probe.profile.max_output_tokens = most
        probe.output_schema_json, probe.is_probe = "", True
        return await self._models.accepts(probe, self._model, None, brief=False)

    async def _content(self, failure: pb.Failure) -> Refused | None:
        """Looks among the new messages first, since they are few, and then among all."""
        search, suspects = Search(self._accepts_alone), self._suspects
        few = 0 < len(suspects) < len(self._messages)
        found = (
            await search.culprits(suspects)
            if few and not await self._accepts_alone(suspects)
            else []
        )
        if refused := await self._confirmed(failure, found):
            return refused
        found = await search.culprits([*self._messages])
        # What the model has already answered is never withdrawn for its size, only summarised.
        filled = (filler(m) if seq in found else m for seq, m in self._messages.items())
        if set(found) - set(suspects) and not await self._accepts(filled):
            return None
        return await self._confirmed(failure, found)

    async def _confirmed(self, failure: pb.Failure, seqs: Sequence[int]) -> Refused | None:
        """Takes out as little of these messages as lets the request succeed, if anything does."""
        tried = list(self._messages.values())
        for extent in (pb.WITHDRAWAL_PART, pb.WITHDRAWAL_WHOLE):
            rest = self._without(seqs, whole=extent == pb.WITHDRAWAL_WHOLE)
            if rest != tried and await self._accepts(tried := rest):
                return self._refused(failure, seqs, extent)
        return None

    def _refused(
        self, failure: pb.Failure, seqs: Sequence[int], extent: pb.Withdrawal.ValueType
    ) -> Refused:
        if seqs:
            failure.message += " (What it refused is now left out of the conversation.)"
        return Refused(failure, seqs, extent)

    def _without(self, seqs: Collection[int], *, whole: bool) -> list[Message]:
        parts = (withdrawn(m, whole=whole) if s in seqs else m for s, m in self._messages.items())
        return [part for part in parts if part is not None]

    async def _accepts_alone(self, seqs: Sequence[int]) -> bool:
        return await self._accepts(isolated(self._messages, set(seqs)))

    async def _accepts(self, messages: Iterable[Message]) -> bool:
        probe = replace(self._prompt, entries=[Entry(message) for message in messages])
        return await self._models.accepts(probe, self._model, self._refusal)
