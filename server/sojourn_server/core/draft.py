"""The events of one round, while they are being decided. Only the core can emit an event."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sojourn import v1 as pb
from sojourn_server.core import checks, files, fold, schemas, sent, snapshot
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls.idempotency import key_of, name_of
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.facts import Facts, Record, Tab
from sojourn_server.core.policy import ASSUMED_WINDOW
from sojourn_server.core.state import State
from sojourn_server.core.units import blob_id_of, timestamp, utf8, utf8_size
from sojourn_server.errors import Code, Fault
from sojourn_server.hooks import Context
from sojourn_server.slices import paced, pause

_KINDS = {
    GetMessageClass(field.message_type): field.name
    for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields
    if field.message_type
}
# For each token of the window, a message's files may show this much text whole. Dense text, such as
# a table of numbers, takes about a token for two bytes.
_WHOLE_BYTES_PER_TOKEN = 2
_LARGE_BYTES = 64 * 1024
_STATE_COPIES = 3
_PARSED_PER_BYTE = 25
_SHARED_DATA_CHARS = 16 * 1024
_SHARED_VALUE_CHARS = 1024
_MOST_SHARED = 16


class Baseline:
    """An earlier state and the events since, from which a draft can rebuild its state.

    The fold changes the state in place. This lets a change be undone with no copy for each input.
    """

    def __init__(self, state: State) -> None:
        self.snapshot = snapshot.encode(state) if state.last_seq else None
        self.events: list[bytes] = []
        """They are kept encoded, in which form they take a tenth of the memory."""
        self._event_bytes = 0
        self._shared: dict[str | int, tuple[str, Any]] = {}

    def extend(self, events: Iterable[pb.Event]) -> None:
        self.events += (encoded := list(map(pb.Event.SerializeToString, events)))
        self._event_bytes += sum(map(len, encoded))

    @property
    def is_stale(self) -> bool:
        """A larger state is encoded less often, so that the cost for each event stays the same."""
        size = len(self.snapshot or b"")
        return len(self.events) > 32 + size // 256 or self._event_bytes > _LARGE_BYTES + 4 * size

    @property
    def size(self) -> int:
        """About how many bytes it and its state take."""
        stored = len(self.snapshot or b"") + self._event_bytes
        parsed = sum([len(text) for text, _ in self._shared.values()]) if self._shared else 0
        return _STATE_COPIES * stored + _PARSED_PER_BYTE * parsed

    def data(self, turn: int, context_json: str) -> Any:
        """A turn's context data. If it is large, all of the turn's calls get the same object."""
        if len(context_json) <= _SHARED_DATA_CHARS:
            return schemas.parse(context_json) if context_json else None
        if turn not in self._shared:
            self._shared = {key: each for key, each in self._shared.items() if isinstance(key, str)}
        return self.parsed(turn, context_json, schemas.parse)

    def parsed(self, key: str | int, text: str, parse: Callable[[str], Any]) -> Any:
        """Whoever asks with the same key and text gets the same object."""
        if key not in self._shared or self._shared[key][0] != text:
            if len(self._shared) >= _MOST_SHARED:
                del self._shared[next(iter(self._shared))]
            self._shared[key] = text, parse(text)
        return self._shared[key][1]


def _basis(state: State) -> tuple[str, str]:
    """When the revision or the chosen model changes, a turn takes up the present settings."""
    return state.agent.revision.partition("+")[0], state.chosen_model


class _Taken(NamedTuple):
    seq: int
    began: int
    tab: tuple[int, Tab]
    records: Sequence[Record]
    requests: Sequence[sent.Sent]


class Draft:
    """Collects events, and folds each at once so that the next decision sees it."""

    actor: Actor
    """Whose command is being decided."""

    def __init__(
        self, tenant: str, session_id: str, state: State, baseline: Baseline, facts: Facts
    ) -> None:
        self.tenant = tenant
        self.session_id = session_id
        self.state = state
        self.facts = facts
        self.policy = facts.policy.after(state.outset, facts.outset)
        self.now_ms = facts.now_ms
        self.cause: dict[str, Any] = {}
        """The fields that tie each new event to the request being decided."""
        self.events: list[pb.Event] = []
        self.blobs: dict[str, tuple[int, bytes]] = {}
        self.costs: list[tuple[int, pb.Usage]] = []
        self.tabs: dict[int, tuple[int, Tab]] = {}
        """By effect, each tab that no event counts yet, with its turn."""
        for began, tab in facts.tabs.items():
            if began in state.effects and began not in state.counted:
                self.tabs[began] = state.effects[began].turn, tab
        self.taken: list[_Taken] = []
        self.receipts: dict[str, pb.Event] = {}
        self.accepted: list[tuple[Actor, pb.Ack]] = []
        self.secrets = dict(facts.secrets)
        self.relayed_secrets = dict(facts.relayed_secrets)
        self.planned: dict[int, Any] = {}
        self.planned_requests: dict[int, sent.Sent] = {}
        self.bugs: list[Exception] = []
        self._baseline = baseline
        self._time = timestamp(facts.now_ms)
        self._first_seq = state.last_seq + 1

    @property
    def next_seq(self) -> int:
        return self.state.last_seq + 1

    def emit(self, body: Message, turn: int | None = None) -> None:
        """Adds an event, to the active turn unless another is named."""
        state = self.state
        if turn is None:
            turn = state.active.number if state.active else 0
        event = pb.Event(seq=state.last_seq + 1, turn=turn, **self.cause)
        event.time.CopyFrom(self._time)
        pause()
        # A constructor would encode the body and parse it again, which takes twice as long.
        (part := getattr(event, kind := _KINDS[type(body)])).SetInParent()
        part.CopyFrom(body)
        if self.taken and self.taken[-1].seq == event.seq:
            self._add_requests(event)
        pause()
        basis = _basis(state) if kind == "agent_updated" else None
        had_outset = state.outset is not None
        if cost := fold.apply(state, event):
            self.costs.append((event.seq, cost))
        if state.active and not state.active.brought_in:
            is_lacking = state.outset is None or state.outset.agent != state.agent.name
            # A node whose config is older than the spec leaves the outset that goes with it.
            is_new = kind == "turn_started" and not (self.facts.is_ahead and had_outset)
            if is_lacking or is_new or (basis and basis != _basis(state)):
                self._add_outset(event)
        self.events.append(event)

    def _add_outset(self, event: pb.Event) -> None:
        named, blobs = self.policy.present_outset(self.state)
        if named != self.state.outset:
            event.outset.SetInParent()
            event.outset.CopyFrom(named)
            self.state.outset = named
            self._store_with(event, blobs)

    def _store_with(self, event: pb.Event, blobs: Mapping[str, bytes]) -> None:
        for blob_id, data in blobs.items():
            self.blobs.setdefault(blob_id, (event.seq, data))

    def add_planned_requests(self) -> None:
        """They go on the round's last event, so that no later record counts on an earlier setup."""
        state = self.state
        for began, request in self.planned_requests.items():
            if not self.events or began not in state.effects:
                continue
            event = self.events[-1]
            if request.setup == state.request_setup and not request.record.ByteSize():
                # Nearly every call has the setup of the last, and nothing else to record.
                event.requests.add(began_seq=began)
            elif sent.fit_together([request]):
                self._store_with(event, sent.write(event, began, [request], state.request_setup))
                state.request_setup = sent.latest_setup(event.requests) or state.request_setup

    def _add_requests(self, event: pb.Event) -> None:
        for taken in self.taken:
            if taken.seq == event.seq:
                blobs = sent.write(event, taken.began, taken.requests, self.state.request_setup)
                self._store_with(event, blobs)

    @property
    def owes_requests(self) -> bool:
        """Whether a tab has been taken whose requests wait for the next event."""
        return any(taken.requests for taken in self.taken if taken.seq == self.next_seq)

    def emit_for(self, call: OpenCall, body: Message) -> None:
        self.emit(body, turn=0 if call.origin else None)

    def take_tab(self, began: int) -> Sequence[Record]:
        """Gives an effect's model calls to the ledger. The next event must count their usage."""
        if began not in self.tabs:
            return ()
        tab = self.tabs[began][1]
        records, requests = tuple(tab.records()), tab.requests()
        self.taken.append(_Taken(self.next_seq, began, self.tabs.pop(began), records, requests))
        return records

    def undo(self, kept: int, *, suspect: bool) -> None:
        """Takes back all but the first events. A `suspect` state is rebuilt even with none."""
        end, self.cause = self._first_seq + kept, {}
        self.blobs = {name: blob for name, blob in self.blobs.items() if blob[0] < end}
        while self.taken and self.taken[-1].seq >= end:
            taken = self.taken.pop()
            self.tabs[taken.began] = taken.tab
        if not suspect and self.next_seq == end:
            return
        del self.events[kept:]
        self.costs = [cost for cost in self.costs if cost[0] < end]
        self.receipts = {name: event for name, event in self.receipts.items() if event.seq < end}
        self.accepted = [each for each in self.accepted if each[1].seq < end]
        self.state = snapshot.decode(self._baseline.snapshot)
        for event in paced(chain(map(pb.Event.FromString, self._baseline.events), self.events)):
            fold.apply(self.state, event)
        # The number of a turn that was undone goes to the next, which must not get its secrets.
        self.secrets = {n: each for n, each in self.secrets.items() if n <= self.state.turn_count}
        self.relayed_secrets = {n: each for n, each in self.relayed_secrets.items() if n < end}

    def blob_size(self, blob_id: str) -> int | None:
        """The size of a blob that this round stores or that a command names, if it exists."""
        blob = self.blobs.get(blob_id)
        return len(blob[1]) if blob else self.facts.blob_sizes.get(blob_id)

    def store(self, data: bytes) -> str:
        """Makes a blob for the next event to name, and gives its id."""
        self.blobs.setdefault(blob_id := blob_id_of(data), (self.next_seq, data))
        return blob_id

    def read(self, attachments: Iterable[pb.Attachment]) -> list[files.Reading]:
        """Reads files as a client or a tool gave them, each with its data or the id of a blob."""
        return list(files.read_together(map(self._with_data, paced(attachments))))

    def _with_data(self, file: pb.Attachment) -> pb.Attachment:
        if not file.blob_id and not file.size:
            return file
        if not file.blob_id:
            data = file.data
        elif file.blob_id in self.blobs:
            data = self.blobs[file.blob_id][1]
        elif file.blob_id in self.facts.blobs:
            data = self.facts.blobs[file.blob_id]
        else:
            message = "too many stored files are named at once: try again"
            raise Fault(Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", message)
        pause()
        return pb.Attachment(media_type=file.media_type, name=file.name, data=data)

    def stored(self, file: pb.Attachment, reading: files.Reading) -> pb.Attachment:
        """What stands for a file in events. It says enough to size the file without its bytes."""
        return pb.Attachment(
            name=reading.name,
            media_type=reading.type if reading.media else file.media_type or reading.type,
            blob_id=file.blob_id or self.store(reading.media or file.data),
            size=reading.size,
            text_size=utf8_size(reading.text),
        )

    def stored_input(self, message: pb.Input) -> pb.Input:
        """Refuses a file that cannot be read. The smallest texts have first claim on the window."""
        if not message.attachments:
            return message
        checks.check_readable(readings := self.read(message.attachments))
        policy, state = self.policy, self.state
        window = ASSUMED_WINDOW if policy.missing(state) else policy.window(state)
        room, references = window * _WHOLE_BYTES_PER_TOKEN, {}
        for index, reading in sorted(enumerate(readings), key=lambda each: len(each[1].text)):
            if (size := utf8_size(reading.text)) <= max(room, files.EXCERPT_BYTES):
                references[index] = self.stored(message.attachments[index], reading)
                room -= size
            else:
                # `read_result` knows a blob by its id alone, and so needs it in UTF-8.
                blob_id = self.store(utf8(reading.text))
                recoded = pb.Attachment(media_type=reading.type, blob_id=blob_id)
                references[index] = self.stored(recoded, reading._replace(size=size))
                references[index].shown_in_part = True
        return pb.Input(text=message.text, attachments=[references[i] for i in sorted(references)])

    def parsed(self, key: str, text: str, parse: Callable[[str], Any] = schemas.parse) -> Any:
        """Reads JSON that many rounds need. A large value is shared, and must not be changed."""
        is_small = len(text) <= _SHARED_VALUE_CHARS
        return parse(text) if is_small else self._baseline.parsed(key, text, parse)

    def key_context(self) -> Context | None:
        """Whose model request it is, where some provider's key comes from a function."""
        if not self.policy.keys_need_context:
            return None
        return self.user_context(self.state.turn_count, pb.TurnOptions())

    def call_context(self, call: OpenCall) -> Context:
        turn = call.origin.turn if call.origin else self.state.turn.number
        return self.user_context(turn, self.state.options_of(call), call)

    def user_context(
        self, turn: int, options: pb.TurnOptions, call: OpenCall | None = None
    ) -> Context:
        """What users' code is told of where it runs."""
        state = self.state.seen_by(call) if call else self.state
        return Context(
            session_id=self.session_id,
            tenant=self.tenant,
            agent=state.agent.name,
            turn=turn,
            metadata=MappingProxyType(state.metadata),
            owner=state.owner,
            data=self._baseline.data(turn, options.context_json),
            idempotency_key=key_of(self.tenant, self.session_id, state, name_of(call))
            if call
            else "",
        )
