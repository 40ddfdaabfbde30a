"""A log entry for each turn's end and each failure, and the two forms of a log line."""

import json
import logging
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from sojourn import v1 as pb
from sojourn_server.core.fold import kinds_with
from sojourn_server.core.machine import Round
from sojourn_server.engine.observers import Observer
from sojourn_server.store import SessionRef
from sojourn_server.telemetry.words import TOOL_OUTCOME, TURN_STATUS

_BARE = re.compile(r"[\w.:/@-]+", re.ASCII)
_MAY_FAIL = kinds_with("failure")
log = logging.getLogger(__name__)

Fields = dict[str, str | int]


@dataclass(slots=True)
class Entry:
    """A log message that keeps its fields apart, and reads well under any formatter."""

    message: str
    fields: Fields

    def __str__(self) -> str:
        pairs = (
            f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in self.fields.items()
        )
        return f"{self.message} {' '.join(pairs)}"


class TurnLog(Observer):
    """Gives a failure's reason and never its message, which can quote the conversation."""

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        for event in decided.events:
            if noted := _noted(kind := event.WhichOneof("kind") or "", event):
                level, fields = noted
                place: Fields = {"tenant": ref.tenant, "session": ref.id, "turn": event.turn}
                place |= {"seq": event.seq, "agent": decided.state.agent.name}
                log.log(level, Entry(kind, place | fields))


def _noted(kind: str, event: pb.Event) -> tuple[int, Fields] | None:
    if kind == "turn_finished":
        result = event.turn_finished.result
        fields: Fields = {
            "status": TURN_STATUS[result.status],
            "input_tokens": result.usage.input_tokens,
            "output_tokens": result.usage.output_tokens,
        }
        if result.HasField("failure"):
            return logging.WARNING, fields | {"reason": result.failure.reason}
        return logging.INFO, fields
    if kind == "tool_finished":
        call = event.tool_finished.result
        if call.outcome in (pb.TOOL_OUTCOME_FAILED, pb.TOOL_OUTCOME_UNKNOWN):
            return logging.WARNING, {"call": call.call_id, "outcome": TOOL_OUTCOME[call.outcome]}
    elif kind == "turn_recovered":
        return logging.INFO, {}
    elif kind in _MAY_FAIL and (reason := getattr(event, kind).failure.reason):
        return logging.WARNING, {"reason": reason}
    return None


class TextFormat(logging.Formatter):
    """Indents what follows a record's first line, so that no text can pass for a record."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(super().format(record).splitlines())


class JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = record.msg if isinstance(record.msg, Entry) else Entry(record.getMessage(), {})
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": entry.message,
            **entry.fields,
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
