"""One pass over a journal, which takes a message out of it and folds what is left."""

from collections.abc import Iterable, Sequence

from sojourn import v1 as pb
from sojourn_server.core import faults, parts, sent
from sojourn_server.core.redaction import content
from sojourn_server.core.redaction.copies import Copies
from sojourn_server.core.redaction.quotes import Quotes
from sojourn_server.core.redaction.relayed import Relayed
from sojourn_server.core.repeats import REDACTED_DIGEST
from sojourn_server.core.state import State
from sojourn_server.core.units import copied
from sojourn_server.slices import paced


class Rewriting:
    def __init__(
        self, target: pb.Event, wait: pb.Wait, present: State, relayed: Sequence[str] = ()
    ) -> None:
        """Raises a Fault where the target cannot be redacted. The arguments are `Copies`'s.

        With the names for a `Relayed`, only those copies go. The target is the first of them.
        """
        self.state = State()
        self.bound: dict[int, pb.Event] = {}
        """The rewritten events that must be stored together."""
        self.loose: dict[int, pb.Event] = {}
        """Those that can be stored ahead: the journal folds, and a second pass does the rest."""
        self._seq, self._turn = target.seq, target.turn
        self._copies = copies = Relayed(relayed) if relayed else Copies(target, wait, present)
        self._quotes = Quotes([*copies.texts, *(file.name for file in copies.files)])
        self._summaries: set[int] = set()
        self._rewritten: list[int] = []
        self._is_exposed = False
        """Whether the model can see the message, or a summary of it."""
        self._reasoning_through = 0
        self._first_of_command = pb.Event()
        self._created = pb.Event()
        self._brought_in = 0
        """The latest turn that came with the request which created the session."""
        self._lost_blobs: set[str] = set()
        self._lost_files: set[str] = set()
        """Those of them that were a message's, and not a part of a request's record."""
        self._first_naming: dict[str, int] = {}
        probe = content.parts_of(copied(target))
        self.is_needless = not (relayed or copies.texts or any(content.blank(p) for p, _ in probe))
        """Whether the event has no content, as after an earlier redaction."""
        if not self.is_needless:
            copies.check_not_needed(present)

    def take(self, events: Iterable[pb.Event]) -> None:
        """Takes the next events of the journal, and changes them in place."""
        for event in paced(events):
            named = _blobs_of(event)
            was_exposed = self._is_exposed
            self._rewrite(event)
            self._lost_files |= named - _blobs_of(event) if named else named
            if event.requests:
                self._rewrite_requests(event, was_exposed=was_exposed)
            self._lost_blobs |= named - (kept := _blobs_of(event) if named else named)
            for blob_id in kept:
                self._first_naming.setdefault(blob_id, event.seq)
            self._quotes.look_in(event.seq, content.said_in(event))
            self._fold(event)

    def _rewrite(self, event: pb.Event) -> None:
        if event.command_id and event.command_digest:
            self._first_of_command = event
        if event.seq == 1:
            self._created = event
        if event.turn_queued.brought_in:
            self._brought_in = event.turn
        if event.seq == 1 and self._copies.is_in_origin:
            self._forget_digest(event)
        reply = event.reply_held.reply if event.HasField("reply_held") else event.assistant_message
        if self._copies.blank(event, self.state):
            self.bound[event.seq] = event
            # Of what a child's parent has from it, the model is sent only a rewind's notice.
            self._is_exposed |= isinstance(self._copies, Copies) or event.HasField("turns_rewound")
            self._rewritten.append(event.seq)
            content.clear(reply, "reasoning", "provider_state")
            if event.seq == 1 or 0 < event.turn == self._brought_in:
                # A fork's or an import's origin is its own, and stays.
                if self.state.origin == self._created.command_digest:
                    self.state.origin = REDACTED_DIGEST
                self._forget_digest(self._created)
            elif event.command_id and event.command_id == self._first_of_command.command_id:
                self._forget_digest(self._first_of_command)
        elif not self._is_exposed:
            return
        elif (summary := self._summary_of_it(event)) is not None:
            self._summaries.add(event.seq)
            self._rewritten.append(event.seq)
            self.loose |= {event.seq: event} if content.blank(summary) else {}
        elif content.clear(reply, "reasoning", "provider_state"):
            # Reasoning may be sealed, so nobody can tell whether it quotes the message.
            self.loose[event.seq], self._reasoning_through = event, event.seq

    def _rewrite_requests(self, event: pb.Event, *, was_exposed: bool) -> None:
        """The start of a paused reply is stored ahead of that reply, in its turn."""
        may_quote = bool(self._rewritten) or 0 < event.turn == self._turn
        for record in event.requests:
            if may_quote and sent.texts_of(record) and sent.redact(record):
                # A second pass would not know of the blobs that the event has lost.
                self.bound[event.seq] = event
            elif was_exposed and sent.redact(record):
                self.loose[event.seq] = event
        if event.seq in self.bound:
            self.loose.pop(event.seq, None)

    def _forget_digest(self, first: pb.Event) -> None:
        """A command's digest could confirm a guess at what it said."""
        if first.command_digest != REDACTED_DIGEST:
            first.command_digest, self.bound[first.seq] = REDACTED_DIGEST, first

    def _summary_of_it(self, event: pb.Event) -> pb.ContextCompacted | pb.ContextReset | None:
        seqs = self.state.context.seqs
        if event.HasField("context_compacted"):
            summary = event.context_compacted
            return summary if self._holds_it(seqs[: summary.replaced]) else None
        return event.context_reset if event.context_reset.summary and self._holds_it(seqs) else None

    def _holds_it(self, seqs: Iterable[int]) -> bool:
        return any(seq in self._copies.blanked or seq in self._summaries for seq in seqs)

    def _fold(self, event: pb.Event) -> None:
        state = self.state
        seqs, length = state.context.seqs, len(state.context.seqs)
        faults.salvage(state, event)
        if state.context.seqs is not seqs or len(seqs) < length:
            coming = [each.seq for each in state.inbox] + [turn.seq for turn in state.open_turns]
            self._is_exposed = self._holds_it([*state.context.seqs, *coming])

    @property
    def blobs(self) -> dict[str, int | None]:
        """For each blob that has lost an event, the first that still names it, if any does."""
        return {blob_id: self._first_naming.get(blob_id) for blob_id in self._lost_blobs}

    def outcome(self) -> pb.MessageRedacted:
        """What to record, once the whole journal has been taken."""
        sharing = filter(None, map(self._first_naming.get, self._lost_files))
        return pb.MessageRedacted(
            seq=self._seq,
            seqs=self._rewritten,
            reasoning_through=self._reasoning_through,
            quoting_seqs=self._quotes.rarest_first(sorted(sharing)),
        )


def _blobs_of(event: pb.Event) -> set[str]:
    return {file.blob_id for _, file in parts.find(event, pb.Attachment) if file.blob_id}
