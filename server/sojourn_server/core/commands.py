"""The table of commands, and the checks that every command passes before its decision."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from sojourn import v1 as pb
from sojourn_server.config.access import Scope
from sojourn_server.core import bounds, checks, parts, repeats, waits
from sojourn_server.core.authority import Actor
from sojourn_server.core.delegation import relay
from sojourn_server.core.draft import Draft
from sojourn_server.core.facts import Lookup
from sojourn_server.errors import Code, Fault, invalid, no_blob
from sojourn_server.text import quoted

Decision = Callable[[Draft, Any], pb.Event | None]
_D = TypeVar("_D", bound=Decision)
_BLOB_ID = re.compile("[0-9a-f]{64}")
# A command may name as many stored bytes as a request could have carried.
_MAX_NAMED_BYTES = 32 * 1024 * 1024


class Starts(enum.Enum):
    """What a command sets going. A tenant at its limit can only send those that start nothing."""

    NOTHING = enum.auto()
    AGENT = enum.auto()
    """New work for the session's own agent, which the sender's token must be for."""
    MORE = enum.auto()
    """More of the work that the session already has."""


@dataclass(frozen=True, slots=True)
class CommandKind:
    decide: Decision
    scopes: tuple[Scope, ...]
    starts: Starts | Callable[[Any], Starts]
    answers: tuple[str, ...]


COMMANDS: dict[str, CommandKind] = {}


def command(
    *scopes: Scope, starts: Starts | Callable[[Any], Starts], answers: tuple[str, ...] = ()
) -> Callable[[_D], _D]:
    """Declares a function as the decision of the command that it is named after.

    Any one of `scopes` allows it. `answers` lists the kinds of wait that its `wait_id` can name.
    The files that it names are found from its message in the schema. The decision may raise a
    Fault at any point, and whatever it has emitted by then is undone. The ack follows from the
    event that it returns, or else from its first.
    """

    def declare(decide: _D) -> _D:
        COMMANDS[decide.__name__] = CommandKind(decide, scopes, starts, answers)
        return decide

    return declare


def _read(sent: pb.Command) -> tuple[str, CommandKind, Any]:
    if (name := sent.WhichOneof("kind")) is None or name not in COMMANDS:
        raise invalid("command", "is empty, or of a kind that this server does not know")
    return name, COMMANDS[name], getattr(sent, name)


def check_scopes(actor: Actor, sent: pb.Command) -> None:
    """Refuses what the actor may not ask of any session."""
    name, kind, body = _read(sent)
    actor.require(f"the {name} command", *kind.scopes)
    if "configure" not in actor.scopes:
        for _, options in parts.find(body, pb.TurnOptions):
            actor.check_options(options)


def is_relayed(sent: pb.Command) -> bool:
    """Whether it answers a descendant's wait, so that its ack must come from there."""
    name = sent.WhichOneof("kind") or ""
    kind = COMMANDS.get(name)
    return bool(kind and kind.answers and "/" in getattr(sent, name).wait_id)


def look_up(lookup: Lookup, sent: pb.Command) -> None:
    if (name := sent.WhichOneof("kind")) is None or name not in COMMANDS:
        return
    if COMMANDS[name].answers and not lookup.state.shown_wait(getattr(sent, name).wait_id):
        lookup.ended_wait_ids.add(getattr(sent, name).wait_id)
    if is_relayed(sent):
        lookup.relayed_ids.update([(getattr(sent, name).wait_id, sent.id)] if sent.id else ())
        return
    lookup.command_ids.update([sent.id] if sent.id else ())
    lookup.starts_work |= COMMANDS[name].starts is not Starts.NOTHING
    look_up_files(lookup, getattr(sent, name))
    if name == "rewind":
        lookup.rewound_turns.add(sent.rewind.turn)


def look_up_files(lookup: Lookup, body: Any) -> None:
    for count, (_, file) in enumerate(parts.find(body, pb.Attachment)):
        if count < checks.MAX_ATTACHMENTS and _BLOB_ID.fullmatch(file.blob_id):
            lookup.blob_ids.add(file.blob_id)


def check_files(draft: Draft, body: Any) -> None:
    """Refuses a request that names a blob which the session lacks, or too many bytes."""
    named = 0
    for count, (_, file) in enumerate(parts.find(body, pb.Attachment)):
        if count < checks.MAX_ATTACHMENTS and file.blob_id:
            if (size := draft.blob_size(file.blob_id)) is None:
                raise no_blob(file.blob_id)
            if (named := named + size) > _MAX_NAMED_BYTES:
                raise invalid("attachments", "name more than 32 MiB")


def check_quota(draft: Draft, actor: Actor) -> None:
    facts, running = draft.facts, draft.state.status == pb.SESSION_STATUS_RUNNING
    no_place = facts.no_place or (facts.no_place_for_user if actor.is_end_user else None)
    if fault := facts.no_quota or (None if running else no_place):
        raise fault


def check_storage(draft: Draft, actor: Actor | None) -> None:
    """For what starts no work and ends none, and could yet fill the store."""
    if fault := draft.facts.no_storage:
        raise fault
    if actor:
        _check_share(draft, actor)


def _check_share(draft: Draft, actor: Actor, body: Any = None) -> None:
    if not actor.is_end_user or (room := draft.facts.user_room) is None:
        return
    if room <= (body.ByteSize() if body is not None and room < _MAX_NAMED_BYTES else 0):
        raise share_is_full()


def share_is_full() -> Fault:
    message = "this does not fit in user_max_stored_bytes: delete conversations to make room"
    return Fault(Code.RESOURCE_EXHAUSTED, "USER_STORAGE_QUOTA", message)


def decide(draft: Draft, actor: Actor, sent: pb.Command) -> pb.Ack | relay.Relay:
    """Carries out a command once, however often it is sent. Raises a Fault to refuse it."""
    check_scopes(actor, sent)
    actor.check_reach(draft.session_id, draft.state)
    checks.check_name("command.id", sent.id, required=False)
    assert not sent.secrets, "secrets that were not sealed"
    sent.DiscardUnknownFields()
    _, kind, body = _read(sent)
    if relayed := is_relayed(sent):
        if first := draft.facts.relayed_receipts.get((body.wait_id, sent.id)):
            _repeat(relay.passed_down(sent, body.wait_id.rpartition("/")[2]), first)
            return pb.Ack(command_id=sent.id, duplicate=True)
        if earlier := relay.rejoin(draft, sent, body.wait_id):
            return earlier
    elif first := draft.receipts.get(sent.id) or draft.facts.receipts.get(sent.id):
        return _repeat(sent, first)
    if kind.answers:
        waits.check_answer(draft, actor, body.wait_id, kind.answers)
    if relayed:
        return relay.begin(draft, actor, sent, body.wait_id)
    _admit(draft, actor, kind, body)
    written = len(draft.events)
    draft.actor, draft.cause = actor, {"command_id": sent.id, "actor": actor.name}
    receipt = kind.decide(draft, body)
    for event in draft.events[written:]:
        bounds.check(draft.state, event)
    if sent.id and len(draft.events) == written:
        _check_share(draft, actor)
        draft.emit(pb.CommandNoted(), turn=0)
    draft.cause = {}
    if len(draft.events) == written:
        return pb.Ack()
    first = receipt or draft.events[written]
    if sent.id:
        first.command_digest, draft.receipts[sent.id] = repeats.digest_of(sent), first
    draft.accepted.append((actor, ack := _ack(first)))
    return ack


def _admit(draft: Draft, actor: Actor, kind: CommandKind, body: Any) -> None:
    check_files(draft, body)
    checks.check_times(body)
    if (restrictions := draft.state.restrictions).overrides.HasField("providers"):
        for _, options in parts.find(body, pb.TurnOptions):
            checks.check_provider_kept(restrictions, options.profile.model)
    starts = kind.starts(body) if callable(kind.starts) else kind.starts
    if starts is Starts.AGENT and draft.state.workflow:
        # A token reaches an instance through its participants, and may not be for this agent.
        actor.check_agents([draft.state.agent.name])
        actor.require("sending a message to a workflow's instance", "chat", "configure")
    if starts is not Starts.NOTHING:
        check_quota(draft, actor)
        _check_fits(body, draft.facts.storage_room)
        _check_share(draft, actor, body)


def _check_fits(body: Any, room: int | None) -> None:
    # Sizing a large command is slow, and none is larger than this.
    if room is not None and room < _MAX_NAMED_BYTES and (size := body.ByteSize()) > room:
        problem = f"this has {size:,} bytes, and the tenant's max_stored_bytes leaves {room:,}"
        message = f"{problem}: delete sessions or memories to make room"
        raise Fault(Code.RESOURCE_EXHAUSTED, "STORAGE_QUOTA", message)


def _repeat(sent: pb.Command, first: pb.Event) -> pb.Ack:
    if not repeats.is_repeat(sent, first.command_digest):
        message = f"the id {quoted(sent.id)} was used for a different command"
        raise Fault(Code.ALREADY_EXISTS, "COMMAND_ID_REUSED", message)
    ack = _ack(first)
    ack.duplicate = True
    return ack


def _ack(first: pb.Event) -> pb.Ack:
    """An ack follows from one event of its command alone, so a repeat gets the same one."""
    # Every event about a loop has this field.
    loop = getattr(getattr(first, first.WhichOneof("kind") or ""), "loop", 0)
    return pb.Ack(command_id=first.command_id, turn=first.turn, seq=first.seq, loop=loop)
