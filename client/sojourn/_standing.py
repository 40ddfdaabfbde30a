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
                self.waits = {wait.id: wait for wait in state.waits}

    def _apply(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "turn_queued":
                self.turns.add(event.turn)
            case "turn_finished":
                self.turns.discard(event.turn)
            case "wait_started":
                self.waits[event.wait_started.wait.id] = event.wait_started.wait
            case "wait_updated":
                self.waits[event.wait_updated.wait.id] = event.wait_updated.wait
            case "wait_ended":
                self.waits.pop(event.wait_ended.wait_id, None)
            case "tool_started":
                self._claim(event.tool_started)
            case "session_faulted" if event.session_faulted.dropped:
                self.waits.clear()

    def _claim(self, started: pb.ToolStarted) -> None:
        for wait in self.waits.values() if not started.worker_id else ():
            if wait.client_tool.call.id == started.call.id and not wait.child_session_id:
                # The wait is copied, because its event may be in the application's hands.
                claimed = self.waits[wait.id] = copy.deepcopy(wait)
                claimed.client_tool.claimed = True
                claimed.expire_time.CopyFrom(started.expire_time)
