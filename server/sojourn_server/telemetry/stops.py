"""Tells the default log when work that nobody watches has stopped short, or content is lost."""

import logging

from sojourn import v1 as pb
from sojourn_server.core.machine import Round
from sojourn_server.engine.observers import Observer
from sojourn_server.store import SessionRef

log = logging.getLogger(__name__)


class StopLog(Observer):
    """Gives a failure's reason and never its message, which can quote the conversation."""

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        workflow, withdrawn = decided.state.workflow, decided.state.context.shortened
        for event in decided.events if workflow or withdrawn or decided.state.loop_count else ():
            ended, final = event.turn_finished.result, event.loop_finished.final
            if event.HasField("loop_interrupted"):
                stop = event.loop_interrupted
                what = f"loop {stop.loop} is interrupted ({stop.failure.reason}), and needs a retry"
            elif seqs := event.content_withdrawn.seqs:
                what = f"the provider refuses events {list(seqs[:20])}, so they are withdrawn"
            elif final.status == pb.LOOP_STATUS_FAILED:
                what = f"loop {final.number} has failed"
            elif final.status == pb.LOOP_STATUS_LIMITED:
                what = f"loop {final.number} has stopped: {final.reason}"
            elif workflow and event.turn == workflow.turn and ended.HasField("failure"):
                what = f"the workflow {workflow.definition.name!r} failed ({ended.failure.reason})"
            else:
                continue
            log.warning("session %r of %r: %s", ref.id, ref.tenant, what)
