"""The schema's enum values, as logs, metrics and traces spell them."""

from sojourn import v1 as pb


def _words(values: list[tuple[str, int]], prefix: str) -> dict[int, str]:
    return {number: name.removeprefix(prefix).lower() for name, number in values}


TURN_STATUS = _words([*pb.TurnStatus.items()], "TURN_STATUS_")
TOOL_OUTCOME = _words([*pb.ToolOutcome.items()], "TOOL_OUTCOME_")
FINISH_REASON = _words([*pb.FinishReason.items()], "FINISH_REASON_")
