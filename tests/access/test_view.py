"""Fills every message that an end user can get, from the schema, and looks for private values."""

import os
import random

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from sojourn import v1 as pb
from sojourn_server.access.scopes import SCOPES
from sojourn_server.api.service import SERVICE
from sojourn_server.core.conversation import view
from sojourn_server.core.conversation.shown import SHOWN, When
from sojourn_server.errors import Code, Fault

SEEDS = int(os.environ.get("VIEW_SEEDS", 40))
RESPONSES = [m.output_type for m in SERVICE.methods if "user" in SCOPES[m.name]]
MARKER, NUMBER = "PRIVATE", 1_234_567
# This says a second time which texts and numbers are an end user's. All others get a marker.
PUBLIC = {
    "Timestamp": "seconds nanos",
    "Duration": "seconds nanos",
    "Ack": "command_id turn seq",
    "AgentSpec": "name",
    "Annotated": "values removed",
    "MessageRedacted": "seq seqs reasoning_through",
    "AssistantMessage": "text",
    "Attachment": "media_type blob_id size name",
    "Delta": "turn text",
    "Event": "seq turn whole_blob_id",
    "Failure": "code reason",
    "HandedOff": "from_agent",
    "HistoryBroughtIn": "turns",
    "Input": "text",
    "Lineage": "session_id seq",
    "ListEventsResponse": "last_seq",
    "ListLoopsResponse": "next_page_token",
    "ListSessionsResponse": "next_page_token",
    "ListTurnsResponse": "next_page_token",
    "Loop": "number iterations turn",
    "OwnerSet": "owner",
    "QuestionWait": "text choices schema_json",
    "ReadBlobResponse": "data",
    "Rested": "last_seq",
    "SearchHit": "seq turn role snippet",
    "SearchSessionResponse": "next_page_token",
    "SearchSessionsResponse": "next_page_token damaged_session_ids",
    "Session": "id owner last_seq active_turn queued_turns workflow workflow_status annotations",
    "SessionCreated": "owner annotations",
    "Source": "url title start end",
    "ToolCall": "id name",
    "ToolProgress": "call_id done total",
    "ToolResult": "call_id",
    "Turn": "number retry_of call_id",
    "TurnQueued": "loop retry_of call_id",
    "TurnResult": "text output_json",
    "TurnsRewound": "last_turn",
    "Wait": "id turn child_session_id",
    "WaitEnded": "wait_id answer",
    "Workflow": "id name last_seq turn",
}
# With this flag set, these fields are public. Without it, nothing under them is.
OPTED = {
    "AssistantMessage": ("reasoning_shown", "reasoning"),
    "ClientTool": ("for_user", "name description parameters_json"),
    "Delta": ("reasoning_shown", "reasoning"),
    "Feedback": ("by_user", "comment"),
    "FeedbackGiven": ("by_user", "turn comment"),
    "SecretWait": ("for_user", "names"),
    "ToolCall": ("shown", "arguments_json"),
    "ToolDefinition": ("for_user", "name description parameters_json"),
    "ToolProgress": ("shown", "message"),
    "ToolResult": ("shown", "content attachments"),
}
# Nothing under these is public, although the same kinds of message are elsewhere.
CLOSED = {
    *("ReplyHeld", "LoopSpec", "Plan", "Order", "Report", "OrderDelivered", "AnswerDecided"),
    *("ReviewWait", "ReconcileWait", "WorkerWait", "OutageWait", "Restrictions"),
    *("WorkflowDefinition", "Step", "AgentUpdated", "ClientToolsSet", "SessionImported"),
}


class Planter:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.private, self.kinds = set(), set()

    def fill(self, message, closed=False, opened=()):
        name, chance = message.DESCRIPTOR.name, self.chance
        closed |= name in CLOSED
        public = {*PUBLIC.get(name, "").split(), *opened}
        flag, opted = OPTED.get(name, ("", ""))
        skipped, shut = {flag}, set()
        for oneof in message.DESCRIPTOR.oneofs:
            skipped |= {f.name for f in chance.sample(list(oneof.fields), len(oneof.fields) - 1)}
        if flag and chance.random() < 0.5:
            setattr(message, flag, True)
            public |= {*opted.split()}
        else:
            shut = {*opted.split()} - public
        for field in message.DESCRIPTOR.fields:
            if field.name not in skipped:
                self._fill_field(message, field, closed or field.name in shut, public)
        self._fill_by_sender(message, closed)

    def _fill_by_sender(self, message, closed):
        """What is public in these depends on who wrote them, or whom they are for."""
        if isinstance(message, pb.ClientToolWait):
            message.call.Clear()
            message.for_user = self.chance.random() < 0.5
            self.fill(message.call, closed or not message.for_user, ["arguments_json"])
            message.call.id = "call"
        elif isinstance(message, pb.SecretWait):
            message.call.Clear()
            self.fill(message.call, closed or not message.for_user)
        elif isinstance(message, pb.Event):
            self.kinds.add(kind := message.WhichOneof("kind"))
            if kind in ("turn_queued", "turn_steered"):
                self._choose_author(message, getattr(message, kind))

    def _choose_author(self, event, body):
        author = self.chance.choice(["client", "server", "loop", "call_id"])
        if isinstance(body, pb.TurnQueued):
            for name in {"loop", "call_id"} - {author}:
                body.ClearField(name)
            body.brought_in &= author == "client"
        elif author != "client":
            author = "server"
        if author == "server":
            event.actor = event.command_id = ""
        if author != "client":
            self.fill(body.input, closed=True)

    def _fill_field(self, message, field, closed, public):
        holder, is_public = getattr(message, field.name), field.name in public and not closed
        if hasattr(holder, "items"):
            key, value = field.message_type.fields
            name = self._value(key, is_public, field)
            if value.message_type:
                self.fill(holder[name], closed)
            else:
                holder[name] = self._value(value, is_public, field)
        elif hasattr(holder, "append"):
            for _ in range(30 if field.name in ("updates", "events") else 2):
                if field.message_type:
                    self.fill(holder.add(), closed)
                else:
                    holder.append(self._value(field, is_public, field))
        elif field.message_type:
            holder.SetInParent()
            self.fill(holder, closed)
        else:
            setattr(message, field.name, self._value(field, is_public, field))

    def _value(self, field, is_public, place):
        if field.type == FieldDescriptor.TYPE_BOOL:
            return self.chance.random() < 0.5
        if field.type == FieldDescriptor.TYPE_ENUM:
            return self.chance.choice(list(field.enum_type.values)).number
        if not is_public:
            self.private.add(place.full_name)
        text = "public" if is_public else f"{MARKER} {place.full_name}"
        if field.type == FieldDescriptor.TYPE_STRING:
            return text
        if field.type == FieldDescriptor.TYPE_BYTES:
            return text.encode()
        return 7 if is_public else NUMBER


def leaks(seed, planter=None):
    planter, found = planter or Planter(seed), set()
    for kind in RESPONSES:
        planter.fill(response := GetMessageClass(kind)())
        lines = str(view.shown(response)).splitlines()
        found |= {line.strip() for line in lines if MARKER in line or str(NUMBER) in line}
    return found


def fields_under(kinds):
    found, waiting = set(), list(kinds)
    while waiting:
        fields = set(waiting.pop().fields) - found
        found |= fields
        inner = (field.message_type for field in fields if field.message_type)
        waiting += [kind for kind in inner if not kind.GetOptions().map_entry]
    return found


def test_no_private_field_of_the_schema_reaches_an_end_user():
    planted, kinds = set(), set()
    for seed in range(SEEDS):
        planter = Planter(seed)
        assert not leaks(seed, planter), f"seed {seed}"
        planted |= planter.private
        kinds |= planter.kinds
    assert kinds == {field.name for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
    wordless = (FieldDescriptor.TYPE_BOOL, FieldDescriptor.TYPE_ENUM, FieldDescriptor.TYPE_MESSAGE)
    for field in fields_under(RESPONSES):
        is_public = field.name in PUBLIC.get(field.containing_type.name, "").split()
        assert is_public or field.type in wordless or field.full_name in planted, field.full_name


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("AgentSpec", "instructions"),
        ("Session", "metadata"),
        ("Event", "command_digest"),
        ("Event", "turn_queued.input"),
        ("Event", "turn_steered"),
        ("Event", "reply_held.reply"),
        ("Event", "turn_queued.options.context_json"),
        ("ToolResult", "attachments"),
        ("ClientToolWait", "call.arguments_json"),
        ("Delta", "reasoning"),
        ("Failure", "message"),
        ("WaitEnded", "comment"),
        ("TurnResult", "usage.input_tokens"),
    ],
)
def test_a_view_that_shows_one_field_too_many_is_caught(monkeypatch, kind, fields):
    monkeypatch.setitem(SHOWN, kind, [*SHOWN[kind], fields])
    assert any(leaks(seed) for seed in range(SEEDS))


def test_the_list_names_only_fields_of_the_schema():
    kinds = {f.containing_type.name: f.containing_type for f in fields_under(RESPONSES)}
    for name, entries in SHOWN.items():
        for path in " ".join(e.fields if isinstance(e, When) else e for e in entries).split():
            kind = kinds[name]
            for part in path.split("."):
                kind = kind.fields_by_name[part].message_type


def test_a_hidden_event_keeps_its_position_and_a_shown_one_its_words():
    said = {"input": {"text": "hi"}, "options": {"context_json": "1"}}
    events = [
        pb.Event(seq=4, turn=2, actor="ann", turn_queued=said),
        pb.Event(seq=5, turn=2, guard_decided={"reason": "why"}),
    ]
    assert list(map(view.shown, events)) == [
        pb.Event(seq=4, turn=2, turn_queued={"input": {"text": "hi"}}),
        pb.Event(seq=5, turn=2),
    ]


@pytest.mark.parametrize("code", Code)
def test_a_refusal_of_an_unlisted_kind_keeps_its_status_and_loses_its_words(code):
    plain = view.refusal(Fault(code, "ADDED_LATER", MARKER, 2))
    assert (plain.code, plain.reason, plain.retry_delay) == (code, "ADDED_LATER", 2)
    assert plain.message and MARKER not in plain.message
