"""The schema's enum values and kinds of event, as logs, metrics and traces spell them."""

from sojourn import v1 as pb


def kinds_with(field: str) -> frozenset[str]:
    """The kinds of event that have this field."""
    kinds = pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields
    return frozenset(
        kind.name
        for kind in kinds
        if kind.message_type and field in kind.message_type.fields_by_name
    )


def _words(values: list[tuple[str, int]], prefix: str) -> dict[int, str]:
    return {number: name.removeprefix(prefix).lower() for name, number in values}


TURN_STATUS = _words([*pb.TurnStatus.items()], "TURN_STATUS_")
TOOL_OUTCOME = _words([*pb.ToolOutcome.items()], "TOOL_OUTCOME_")
FINISH_REASON = _words([*pb.FinishReason.items()], "FINISH_REASON_")
