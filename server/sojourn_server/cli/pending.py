"""The work that outlasts the turn of a command that does not stay."""

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.narrator import Screen
from sojourn_server.cli.output import brief, note
from sojourn_server.cli.target import Target
from sojourn_server.cli.waits import explain, needs_person
from sojourn_server.cli.watcher import Busy, Watcher, first_of, note_stranded
from sojourn_server.cli.words import awaits_worker, call_text


class NoWorkerError(Exception):
    """The turn needs a worker, and none can find a brief command's private server."""


class Trail:
    """Learns from the updates of one turn's stream what that turn leaves behind."""

    def __init__(self, *, meets_workers: bool) -> None:
        self.turn = 0
        self.position = 0
        """Where the turn ended, or else the last event."""
        self.calls: list[pb.ToolCall] = []
        """The calls that were in the background at any time, and may still be."""
        self._meets_workers = meets_workers
        self._needs_worker = self._ended = False
        self._made: dict[str, pb.ToolCall] = {}
        self._own: set[str] = set()

    def take(self, update: pb.Update) -> None:
        event, state = update.event, update.attached
        self.turn = self.turn or update.ack.turn
        self.calls += state.background_calls
        self._made |= {call.id: call for call in event.assistant_message.tool_calls}
        if call_id := event.call_deferred.result.call_id:
            self._own.add(call_id)
            self.calls.append(self._made.get(call_id, pb.ToolCall(id=call_id)))
        if event.seq and not self._ended:
            self.position = event.seq
            self._ended = event.HasField("turn_finished") and event.turn == self.turn
        waits = (event.wait_started.wait, *state.waits)
        self._needs_worker |= any(wait.turn and awaits_worker(wait) for wait in waits)
        if self.turn and self._needs_worker and not self._meets_workers:
            raise NoWorkerError

    def is_unfinished(self, state: pb.Session) -> bool:
        """Says whether a call that began under this command, or a reply to one, has yet to end."""
        has_turns = bool(self._own and (state.active_turn or state.queued_turns))
        return has_turns or any(call.id in self._own for call in state.background_calls)

    async def see_through(
        self, target: Target, session: sojourn.AsyncSession, screen: Screen, busy: Busy
    ) -> None:
        """Shows what follows the turn, for as long as the session is `busy`."""
        watcher = Watcher(session, screen, self.position, target.timers)
        watcher.narrator.know(self.calls)
        if busy(await session.info()):
            note("Waiting for the calls in the background. Ctrl-C leaves.")
        await first_of(watcher.follow(), watcher.settled(busy))


async def note_pending(target: Target, client: sojourn.AsyncClient, state: pb.Session) -> None:
    """Says what the session still has in the background as the command ends."""
    for call in state.background_calls:
        note(f"Pending in the background as {brief(call.id)}: {brief(call_text(call))}")
    await explain(client, state.id, (w for w in state.waits if not w.turn and needs_person(w)))
    if target.private:
        note_stranded(state)
