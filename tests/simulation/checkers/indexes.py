"""What is kept so that nobody need read a whole state equals what reading it gives."""

from sojourn_server.core import views
from sojourn_server.core.calls.state import CallPhase, WorkerCall
from sojourn_server.core.units import millis
from sojourn_server.core.waits import kind_of


def _scan(state):
    calls, waits = {call.call.id: call for call in state.open_calls}, state.waits
    offers = {wait_id: wait.worker for wait_id, wait in waits.items() if wait.HasField("worker")}
    asked = {
        wait_id: calls[wait.question.call.id]
        for wait_id, wait in waits.items()
        if wait.HasField("question")
    }
    return {
        "ready_calls": {
            call_id: call.origin.seq if call.origin else call.ordinal
            for call_id, call in calls.items()
            if call.phase in (CallPhase.PENDING, CallPhase.CUT)
        },
        "working_calls": {
            call_id: None
            for call_id, call in calls.items()
            if call.phase is CallPhase.RUNNING or call.wait_id in offers
        },
        "worker_calls": {
            wait_id: WorkerCall(offer.name, offer.call.name, offer.worker_id)
            for wait_id, offer in offers.items()
        },
        "expiries": {
            wait_id: millis(wait.expire_time)
            for wait_id, wait in waits.items()
            if wait.HasField("expire_time")
        },
        "server_waits": [wait_id for wait_id, wait in waits.items() if not kind_of(wait).scope],
        "asking": {call.tool_effect: wait_id for wait_id, call in asked.items() if call.started},
    }


class Indexes:
    def __init__(self, session):
        self._disk = session.disk

    def committed(self, decided):
        for name, scanned in _scan(decided.state).items():
            assert getattr(decided.state, name) == scanned, f"the index {name} is not the state's"
        listed = views.worker_calls_of(decided.state)
        assert self._disk.worker_calls == listed, "the table of workers' calls is not the state's"
