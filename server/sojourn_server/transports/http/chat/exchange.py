"""One streamed response: it applies what the page has posted, and follows the turn in question.

The stream ends when the turn does, or when the session rests and waits for the page. While it
waits for anyone else, the stream stays open and says why.
"""

from collections.abc import Awaitable, Callable

from sojourn import v1 as pb
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import sliced
from sojourn_server.transports.http.chat.caller import COPIES, Caller, Enough
from sojourn_server.transports.http.chat.commands import Commands, gone
from sojourn_server.transports.http.chat.dialect import Dialect
from sojourn_server.transports.http.chat.posts import Held, Post
from sojourn_server.transports.http.chat.transcript import Stage, Transcript, Turn, call_id_of

_RESTARTED = Fault(Code.ABORTED, "REPLY_RESTARTED", "the reply has begun again: resume the stream")


async def history(
    caller: Caller, session_id: str, through: int, *, may_review: bool
) -> tuple[dict[int, Turn], bool]:
    """The newest turns, and whether they are all."""
    events, _ = await caller.events_since(session_id, through)
    transcript = Transcript(may_review=may_review)
    await sliced(transcript.take_all, events)
    return transcript.turns, not events or events[0].seq == 1


class Exchange:
    def __init__(
        self,
        caller: Caller,
        dialect: Dialect,
        post: Post,
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self._caller, self._dialect, self._post, self._write = caller, dialect, post, write
        self._number = self._cursor = 0
        self._status = pb.SESSION_STATUS_RUNNING
        self._delay: str | None = None
        self._answered: set[str] = set()
        self._results: dict[str, str] = {}
        self._has_sent = self._missed_turns = self._must_restate = self._may_review = False

    async def take(self, response: pb.ConverseResponse) -> None:
        for update in response.updates:
            match update.WhichOneof("kind"):
                case "attached":
                    await self._begin(update.attached)
                case "event":
                    self._cursor, self._status = update.event.seq, pb.SESSION_STATUS_RUNNING
                    await self._take_event(update.event)
                case "delta":
                    self._transcript.preview(update.delta)
                case "rested":
                    self._status = update.rested.status
        turn = self._transcript.turns.get(self._number)
        has_ended = bool(turn and await self._tell(turn))
        if output := await sliced(self._dialect.take_output):
            await self._write(output)
        if has_ended:
            raise Enough
        self._caller.read.set(turn.size * COPIES if turn else 0)

    async def _take_event(self, event: pb.Event) -> None:
        turn = self._transcript.turns.get(self._number)
        # A rewind must not take the turn away before its end has been told.
        if turn and turn.result:
            return
        if event.turn == self._number:
            self._transcript.take(await self._caller.whole(self._post.session_id, event))
        elif not (event.HasField("turn_queued") or event.HasField("turns_rewound")):
            self._transcript.take(event)

    async def _begin(self, session: pb.Session) -> None:
        post, dialect, scopes = self._post, self._dialect, await self._caller.scopes()
        self._cursor, self._status = session.last_seq, session.status
        self._may_review = "review" in scopes
        self._transcript = Transcript(may_review=self._may_review)
        self._commands = Commands(self._caller, session, post)
        if post.tools and post.message and "configure" in scopes:
            await self._commands.offer_tools(post.tools)
        answered = await self._commands.answer()
        self._answered = {wait.id for wait in answered}
        # An end user is not shown a call's result, though their own page gave it.
        calls = (call_id_of(wait) for wait in answered if wait.client_tool.for_user)
        self._results = {call_id: post.answers[call_id].text for call_id in calls}
        is_new = False
        if post.message:
            self._number, is_new = await self._commands.send()
            self._has_sent, self._missed_turns = True, bool(session.active_turn)
        elif answered and dialect.restates:
            self._number = answered[0].turn
        elif not dialect.restates:
            self._number = post.held.turn
        self._must_restate = dialect.restates and not (is_new or (answered and not post.message))
        if not is_new:
            await self._catch_up(session)
        # Only the session knows which waits are open, since a fork ends some with no event.
        folded = self._transcript.waits
        self._transcript.waits = {wait.id: folded.get(wait.id, wait) for wait in session.waits}
        dialect.held = Held(self._number)
        if held := self._transcript.turns.get(post.held.turn):
            dialect.held = post.held.within(held)
        # The stream may now last for hours.
        post.message, post.answers, post.tools, post.secrets, post.held = None, {}, None, {}, Held()
        self._caller.posted.set(sum(map(len, self._results.values())))
        if self._number or dialect.restates:
            dialect.begin(post)
        if not self._number:
            await self.end_without_turn()
            raise Enough

    async def end_without_turn(self) -> None:
        if self._dialect.restates:
            self._dialect.restate([], None, is_complete=True)
            self._dialect.finish(None)
            await self._write(self._dialect.take_output())

    async def _catch_up(self, session: pb.Session) -> None:
        """With no turn in question, it takes the active one, or else the newest."""
        wanted = self._number or session.active_turn
        events, queued = await self._caller.events_since(
            session.id, session.last_seq, lambda event: not wanted or event.turn <= wanted
        )
        if wanted and not (queued and queued.turn == wanted):
            raise gone("the reply")
        if queued:
            await sliced(self._transcript.take_all, events)
            self._number = queued.turn
            self._transcript.turns = {queued.turn: self._transcript.turns[queued.turn]}

    async def _tell(self, turn: Turn) -> bool:
        """Says whether the stream has ended."""
        dialect, asked = self._dialect, self._asked()
        own = [wait for wait in asked if wait.turn == turn.number]
        if self._has_sent and not (turn.has_started or turn.result):
            await self._pass(asked)
        if self._missed_turns and turn.has_started:
            self._missed_turns, self._must_restate = False, dialect.restates
        for call_id, text in self._results.items():
            if call := turn.calls.get(call_id):
                call.content = call.content or text
        if self._must_restate:
            await self._restate(turn)
        if not await self._draw(turn):
            dialect.fail(_RESTARTED.reason, _RESTARTED.message)
            return True
        # A call would never run if it were claimed for a stream that cannot go on.
        if own and all(wait.HasField("client_tool") for wait in own):
            await self._hand_over(turn, own)
            await self._draw(turn)
        if (delay := None if own else self._cause_of_delay(turn)) != self._delay:
            self._delay = delay
            dialect.delay(delay)
        if turn.result:
            dialect.finish(turn)
        elif own:
            dialect.pause(turn, own)
        return bool(turn.result or own)

    async def _draw(self, turn: Turn) -> bool:
        """It is false if the page must resume, to be rid of what is no longer so."""
        if await sliced(self._dialect.tell, turn):
            return True
        if self._dialect.restates:
            await self._restate(turn)
            await sliced(self._dialect.tell, turn)
        return self._dialect.restates

    def _asked(self) -> list[pb.Wait]:
        """The page's waits, once all else has come to rest and its answers have taken effect."""
        waits = self._transcript.waits
        if self._status == pb.SESSION_STATUS_RUNNING or not self._answered.isdisjoint(waits):
            return []
        return [wait for wait in waits.values() if wait.turn and self._transcript.is_for_page(wait)]

    async def _pass(self, asked: list[pb.Wait]) -> None:
        """A user who writes in place of an answer would otherwise wait behind their own silence."""
        for number in {wait.turn for wait in asked}:
            await self._commands.submit(cancel={"turn": number})
        self._answered.update(wait.id for wait in asked)

    async def _hand_over(self, turn: Turn, waits: list[pb.Wait]) -> None:
        """A call is claimed first, so that neither a reload nor a second tab runs it again."""
        for wait in waits:
            if not wait.client_tool.claimed:
                stage = Stage.HANDED if await self._commands.claim(wait) else Stage.RUNNING
                turn.draw(turn.calls[call_id_of(wait)], stage)

    async def _restate(self, turn: Turn) -> None:
        self._must_restate = False
        turns, is_complete = await history(
            self._caller, self._post.session_id, self._cursor, may_review=self._may_review
        )
        turns[turn.number] = turn
        in_order = [turns[number] for number in sorted(turns)]
        await sliced(self._dialect.restate, in_order, turn, is_complete=is_complete)

    def _cause_of_delay(self, turn: Turn) -> str | None:
        waits = [wait for wait in self._transcript.waits.values() if wait.turn == turn.number]
        if turn.result:
            return None
        if self._status == pb.SESSION_STATUS_PAUSED:
            return "resume"
        if not turn.has_started:
            return "earlier-turn"
        if any(wait.HasField("outage") for wait in waits):
            return "model"
        if self._status == pb.SESSION_STATUS_RUNNING or any(w.id in self._answered for w in waits):
            return None
        return "secrets" if any(wait.secret.for_user for wait in waits) else "staff"
