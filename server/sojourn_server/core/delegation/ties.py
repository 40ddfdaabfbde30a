"""What ties an imported session to the relatives that come with it, and to its open calls."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls.idempotency import keys_in_use
from sojourn_server.core.delegation.state import LinkPhase
from sojourn_server.core.draft import Draft
from sojourn_server.core.session import spec
from sojourn_server.core.state import State
from sojourn_server.core.units import journal_mark
from sojourn_server.errors import invalid

_KEY = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True, slots=True)
class Source:
    """What an export says of one of its sessions."""

    session_id: str = ""
    keys: Mapping[str, str] = field(default_factory=dict)
    with_parent: bool = False
    present: Container[str] = ()
    """The new ids of the sessions that come with it, or that it has yet to create."""
    importer: Actor | None = None


def unconfirmed(state: State) -> list[str]:
    """The children that the order on its way would create, unless they exist."""
    first = {child_id: given[0].order_given.order for child_id, given in state.outboxes.items()}
    return [name for name, o in first.items() if o.HasField("assignment") or o.overtaken.ByteSize()]


def is_at_rest(state: State) -> bool:
    has_work = state.open_turns or state.loops or state.background or state.ended_call
    is_released = state.link is not None and state.link.phase is LinkPhase.RELEASED
    return is_released and not (has_work or state.effects or state.waits or state.children)


def imported(draft: Draft, source: Source) -> pb.SessionImported:
    state = draft.state
    steps = state.workflow.steps.values() if state.workflow else ()
    participants = (step.child for step in steps if step.failure or not step.finished)
    known = {*state.children, *state.outboxes, *participants}
    event = pb.SessionImported(
        with_parent=source.with_parent,
        child_session_ids=sorted(name for name in known if name in source.present),
    )
    if source.session_id:
        event.source_mark = journal_mark(source.session_id)
        # Format 1 names neither keys nor tenant, and a move most often stays in its tenant.
        for name, guess in keys_in_use(draft.tenant, source.session_id, state).items():
            event.idempotency_keys[name] = source.keys.get(name, guess)
    if not all(map(_KEY.fullmatch, event.idempotency_keys.values())):
        raise invalid("an idempotency key", "is none that a server makes")
    return event


def check_orders(draft: Draft) -> None:
    """An assignment on its way is a session to be, and is held to the config as one."""
    above = draft.state.link.parent.ancestors if draft.state.link else ()
    for given in draft.state.outboxes.values():
        for order in (event.order_given.order for event in given):
            for _, task in order.ListFields():
                if isinstance(task, pb.Assignment):
                    _check_assignment(draft, task, [*above, draft.session_id])


def _check_assignment(draft: Draft, task: pb.Assignment, ancestors: list[str]) -> None:
    if list(task.parent.ancestors) != ancestors:
        raise invalid("an assignment", "names another session as the parent")
    if spec.is_too_large(task.restrictions):
        raise invalid("an assignment's restrictions", "are larger than any that a server writes")
    checks.check_metadata(task.metadata)
    checks.check_name("owner", task.owner, required=False)
    if task.pins:
        raise invalid("an assignment", "has pins, which only its delivery makes")
    for participant in task.workflow.participants.values():
        spec.for_import(draft.policy, participant)
    name = spec.for_import(draft.policy, task.agent).name
    checks.check_options("an assignment's options", task.options, draft.policy, name)
