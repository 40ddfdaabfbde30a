"""A workflow's steps in words: as a drawing, or as lines that are only ever added to."""

import collections
from collections.abc import Callable, Iterator, Sequence

from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli.activity import WorkerNotes
from sojourn_server.cli.output import brief, exact
from sojourn_server.cli.words import outage_text, with_request_id, worker_text

FINAL = (
    pb.STEP_STATUS_COMPLETED,
    pb.STEP_STATUS_FAILED,
    pb.STEP_STATUS_CANCELLED,
    pb.STEP_STATUS_SKIPPED,
)
_MARKS = {
    pb.STEP_STATUS_PENDING: "·",
    pb.STEP_STATUS_WAITING: "!",
    pb.STEP_STATUS_HELD: "!",
    pb.STEP_STATUS_COMPLETED: "✓",
    pb.STEP_STATUS_FAILED: "✗",
    pb.STEP_STATUS_CANCELLED: "-",
    pb.STEP_STATUS_SKIPPED: "-",
}
_LONGEST_REMARK = 300
_SHORT_LIST = 20


def _by_step(workflow: pb.Workflow) -> Iterator[tuple[pb.Step, list[pb.Step]]]:
    items = collections.defaultdict(list)
    for item in workflow.map_items:
        items[item.name.partition(".")[0]].append(item)
    return ((step, items[step.name]) for step in workflow.steps)


def with_items(workflow: pb.Workflow) -> list[pb.Step]:
    """Every step after its items, which is the order in which they end."""
    return [each for step, items in _by_step(workflow) for each in (*items, step)]


def notable(workflow: pb.Workflow) -> Iterator[pb.Step]:
    """Every step before its items. A long list leaves out those that have completed."""
    for step, items in _by_step(workflow):
        yield step
        is_short = step.item_count <= _SHORT_LIST
        yield from (item for item in items if is_short or item.status != pb.STEP_STATUS_COMPLETED)


def _standing(step: pb.Step) -> str:
    status = enum_word(pb.StepStatus, step.status)
    if step.item_count:
        status += f", {step.completed_items} of {step.item_count} items completed"
    return f"{status}: {step.skip_reason}" if step.skip_reason else status


def heading(step: pb.Step) -> str:
    status, who = _standing(step), f" ({step.participant})" if step.participant else ""
    if step.status == pb.STEP_STATUS_PENDING and step.after:
        status += f", after {brief(', '.join(step.after), 60)}"
    return exact(f"{_MARKS.get(step.status, '»')} {step.name}{who} {status}")


def drawing(step: pb.Step, waits: Sequence[pb.Wait]) -> list[str]:
    """Returns a step's heading, followed by a line for each thing that has happened in it."""
    lines = [heading(step)]
    for attempt in step.attempts:
        if (facts := list(_facts(attempt))) or len(step.attempts) > 1:
            lines += [f"    attempt {attempt.number}", *(f"      {fact}" for fact in facts)]
    lines += [f"    {_waiting(wait)}" for wait in waits if wait.step == step.name]
    if step.HasField("failure"):
        message = brief(step.failure.message, _LONGEST_REMARK)
        lines.append(f"    {with_request_id(message, step.failure.provider_request_id)}")
    return lines


def tally(workflow: pb.Workflow) -> str:
    counts = collections.Counter(step.status for step in workflow.steps)
    return ", ".join(f"{counts[each]} {enum_word(pb.StepStatus, each)}" for each in sorted(counts))


def verdict_text(verdict: pb.CheckVerdict) -> str:
    text = f"{'passed' if verdict.passed else 'failed'} {verdict.check}"
    return brief(f"{text}: {verdict.feedback}" if verdict.feedback else text, _LONGEST_REMARK)


def _facts(attempt: pb.Attempt) -> Iterator[str]:
    for cited in attempt.citations:
        kind = "absent" if cited.absent else "immutable" if cited.immutable else "live"
        text = f"cites {cited.provider} as {cited.input} ({kind})"
        yield brief(f"{text}: {cited.detail}" if cited.detail else text, _LONGEST_REMARK)
    yield from map(verdict_text, attempt.verdicts)
    if attempt.feedback and all(verdict.passed for verdict in attempt.verdicts):
        yield brief(f"ended: {attempt.feedback}", _LONGEST_REMARK)


def _waiting(wait: pb.Wait) -> str:
    if wait.HasField("outage"):
        return outage_text(wait.outage)
    if wait.HasField("worker"):
        running = exact(f"a worker runs {wait.worker.call.name}")
        return running if wait.worker.worker_id else worker_text(wait.worker)
    if wait.HasField("question"):
        return brief(f"asks: {wait.question.text}", _LONGEST_REMARK)
    return brief(f"waits: {wait.reason}", _LONGEST_REMARK)


class Log:
    """Says each thing once, as it becomes true."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said: set[tuple[str, str]] = set()
        self._finished: set[str] = set()
        self._workers = WorkerNotes(say)
        self._outages: set[tuple[str, str]] = set()

    def show(self, workflow: pb.Workflow) -> None:
        for step in with_items(workflow):
            if step.name in self._finished:
                continue
            by = f" by {step.participant}" if step.participant else ""
            for attempt in step.attempts:
                self._once(f"{step.name}: attempt {attempt.number}{by}")
                for fact in _facts(attempt):
                    self._once(f"{step.name}: attempt {attempt.number} {fact}")
            if step.status in FINAL:
                self._finished.add(step.name)
                self._once(f"{step.name}: {_standing(step)}")
        self._workers.replace(workflow.waits)
        for wait in (each for each in workflow.waits if not each.HasField("worker")):
            if not wait.HasField("outage"):
                self._once(f"{wait.step}: {_waiting(wait)}", wait.id)
            # Each try is a new wait, and its cause may be worded anew.
            elif (key := (wait.child_session_id, wait.outage.model)) not in self._outages:
                self._outages.add(key)
                self._say(exact(f"{wait.step}: {_waiting(wait)}"))

    def _once(self, line: str, occasion: str = "") -> None:
        if (line, occasion) not in self._said:
            self._said.add((line, occasion))
            self._say(exact(line))
