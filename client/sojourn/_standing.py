"""Where a session stands, as its stream tells it."""

import copy

from sojourn import v1 as pb


class Standing:
    """Starts from `attached`, and follows the events that came after that."""

    def __init__(self) -> None:
        self.seq = 0
        """The position that this describes. During a replay it is ahead of the stream."""
        self.status: int = pb.SESSION_STATUS_RUNNING
        """It counts as RUNNING from each event until the server says that the session rests."""
        self.turns: set[int] = set()
        """The turns that are active or queued."""
        self.waits: dict[str, pb.Wait] = {}
        self._offers: dict[str, str] = {}  # This maps each call that can be taken to its wait.

    def take(self, update: pb.Update) -> None:
        match update.WhichOneof("kind"):
            case "event" if update.event.seq > self.seq:
                self.seq, self.status = update.event.seq, pb.SESSION_STATUS_RUNNING
                self._apply(update.event)
            case "rested":
                self.status = update.rested.status
            case "attached":
                state = update.attached
                self.seq, self.status = state.last_seq, state.status
                self.turns = {state.active_turn, *state.queued_turns} - {0}
                self.waits, self._offers = {}, {}
                for wait in state.waits:
                    self._open(wait)

    def _apply(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "turn_queued":
                self.turns.add(event.turn)
            case "turn_finished":
                self.turns.discard(event.turn)
            case "wait_started":
                self._open(event.wait_started.wait)
            case "wait_updated":
                self.waits[event.wait_updated.wait.id] = event.wait_updated.wait
            case "wait_ended":
                self.waits.pop(event.wait_ended.wait_id, None)
            case "tool_started":
                self._taken(event.tool_started)
            case "tool_finished":
                self._offers.pop(event.tool_finished.result.call_id, None)
            case "session_faulted" if event.session_faulted.dropped:
                self.waits.clear()

    def _open(self, wait: pb.Wait) -> None:
        self.waits[wait.id] = wait
        call_id = wait.client_tool.call.id or wait.worker.call.id
        if call_id and not wait.child_session_id:
            self._offers[call_id] = wait.id

    def _taken(self, started: pb.ToolStarted) -> None:
        if not (wait := self.waits.get(self._offers.pop(started.call.id, ""))):
            return
        # The wait is copied, because its event may be in the application's hands.
        taken = self.waits[wait.id] = copy.deepcopy(wait)
        taken.expire_time.CopyFrom(started.expire_time)
        if taken.HasField("worker"):
            taken.worker.worker_id = started.worker_id
        else:
            taken.client_tool.claimed = True
