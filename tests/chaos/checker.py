"""Holds what the clients were told against the journals as they are at the end."""

import collections
import json
from dataclasses import dataclass, field

from sojourn import v1 as pb


@dataclass
class Record:
    """All that the clients know of one session."""

    commands: dict = field(default_factory=dict)  # by id
    acks: list = field(default_factory=list)  # those of repeats too
    readings: list = field(default_factory=list)  # for each stream: its cursor, and its events
    surprises: list = field(default_factory=list)  # answers that no fault excuses
    last_word: pb.TurnResult | None = None  # the answer to one more message, after the faults
    journal: list = field(default_factory=list)


def problems(records, ledger):
    """Each is a line that starts with its kind. `ledger` has a token for each run of the tool."""
    found = [
        f"{problem} (session {name})"
        for name, record in records.items()
        for check in (_commands, _history, _liveness, _calls)
        for problem in check(record)
    ]
    return found + list(_tools([e for r in records.values() for e in r.journal], ledger))


def _commands(record):
    written = collections.defaultdict(list)
    for event in record.journal:
        written[event.command_id].append(event)
    for command_id in record.commands:
        # Only the first event of a command has its digest.
        if len(seqs := [event.seq for event in written[command_id] if event.command_digest]) > 1:
            yield f"doubled: command {command_id} is at {seqs}"
    for ack in record.acks:
        events, text = written[ack.command_id], _text(record.commands[ack.command_id])
        in_place = (ack.seq, ack.turn) in [(event.seq, event.turn) for event in events]
        if not in_place or text not in map(_text, events):
            yield f"lost: command {ack.command_id} was acked at {ack.seq}"


def _text(message):
    body = getattr(message, message.WhichOneof("kind"))
    return body.input.text if hasattr(body, "input") else ""


def _history(record):
    if [event.seq for event in record.journal] != list(range(1, len(record.journal) + 1)):
        yield "diverged: the journal has a gap"
    for cursor, events in record.readings:
        if events != record.journal[cursor : cursor + len(events)]:
            yield f"diverged: a reader saw other events after {cursor}"


def _liveness(record):
    yield from (f"surprised: {surprise}" for surprise in record.surprises)
    if record.last_word is None or record.last_word.status != pb.TURN_STATUS_COMPLETED:
        yield f"stuck: one more message gave {record.last_word}"
    queued, finished = (
        sorted(event.turn for event in record.journal if event.HasField(kind))
        for kind in ("turn_queued", "turn_finished")
    )
    if queued != finished:
        yield f"stuck: the turns {queued} were queued, and {finished} finished"


def _calls(record):
    """Every call ends once, and the outcome of each in the background is queued for the model."""
    journal = record.journal
    made = sorted(call.id for event in journal for call in event.assistant_message.tool_calls)
    ended = sorted(filter(None, (event.tool_finished.result.call_id for event in journal)))
    if made != ended:
        yield f"lost: the calls {set(made) ^ set(ended) or 'that were made'} did not end once"
    deferred = sorted(filter(None, (event.call_deferred.result.call_id for event in journal)))
    if deferred != sorted(filter(None, (event.turn_queued.call_id for event in journal))):
        yield f"lost: not each of the background calls {deferred} had one turn for its outcome"


def _tools(events, ledger):
    runs = collections.Counter(ledger)
    calls = [event.tool_started.call for event in events if event.HasField("tool_started")]
    started = collections.Counter(json.loads(call.arguments_json)["token"] for call in calls)
    for token, times in runs.items():
        if times > (started[token] if token.startswith("count_again") else 1):
            yield f"repeated: the call {token} ran {times} times"
        if token not in started:
            yield f"unrecorded: the call {token} ran, and no journal has its start"
    for result in (event.tool_finished.result for event in events):
        if result.outcome == pb.TOOL_OUTCOME_SUCCEEDED and result.content not in runs:
            yield f"invented: the call {result.content} succeeded, and never ran"
