"""One streamed response: it applies what the page has posted, and follows the turn in question.

The stream ends when the turn does, or when the session rests and waits for the page. While it
waits for anyone else, the stream stays open and says why.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from sojourn import v1 as pb
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import sliced
from sojourn_server.transports.http.chat.caller import COPIES, Caller, Enough
from sojourn_server.transports.http.chat.commands import Commands, despite, gone
from sojourn_server.transports.http.chat.dialect import Dialect
from sojourn_server.transports.http.chat.history import Span, history
from sojourn_server.transports.http.chat.posts import Held, Post
from sojourn_server.transports.http.chat.sending import Sending
from sojourn_server.transports.http.chat.transcript import Stage, Transcript, Turn, call_id_of

_RESTARTED = Fault(Code.ABORTED, "REPLY_RESTARTED", "the reply has begun again: resume the stream")


class Exchange:
    def __init__(
        self,
        caller: Caller,
        dialect: Dialect,
        post: Post,
        write: Callable[[bytes], Awaitable[None]],
        is_gone: Callable[[], bool],
    ) -> None:
        self._is_gone = is_gone
        self._caller, self._dialect, self._post, self._write = caller, dialect, post, write
        self._number = self._cursor = 0
        self._status = pb.SESSION_STATUS_RUNNING
        self._delay: str | None = None
        self._answered: set[str] = set()
        self._results: dict[str, str] = {}
        self._claims: dict[str, asyncio.Task[bool]] = {}
        """By wait, the claims of calls that have yet to be written to the page."""
        self._passed_waits: set[str] = set()
        """The waits that were open when the user sent their message."""
        self._unwatched_turns: set[int] = set()
        """The earlier turns that this request has set going, and that no stream shows."""
        self._missed_turns = self._must_restate = self._may_review = False

    async def take(self, response: pb.ConverseResponse) -> None:
        reports = []
        for update in response.updates:
            match update.WhichOneof("kind"):
                case "attached":
                    await self._begin(update.attached)
                case "event":
                    self._cursor, self._status = update.event.seq, pb.SESSION_STATUS_RUNNING
                    await self._take_event(update.event)
                case "delta":
                    self._transcript.preview(update.delta)
                case "progress":
                    reports.append(update.progress)
                case "rested":
                    self._status = update.rested.status
        turn = self._transcript.turns.get(self._number)
        has_ended = bool(turn and await self._tell(turn))
        for report in () if has_ended else reports:
            self._dialect.tell_progress(report)
        if output := await sliced(self._dialect.take_output):
            if self._claims and self._is_gone():
                raise Enough
            # Once a write has begun, the page may get the calls and run them.
            self._claims.clear()
            await self._write(output)
        if has_ended:
            raise Enough
        self._caller.read.set(turn.size * COPIES if turn else 0)

    async def give_calls_back(self) -> None:
        """Releases the claims that never reached the page, so that its next stream gets them."""
        claims, self._claims = self._claims, {}
        if claims:
            # The error that may follow must not carry these calls to the page after all.
            self._dialect.take_output()
        for wait_id, claim in claims.items():
            with contextlib.suppress(Fault):
                if await claim:
                    await self._commands.release(wait_id)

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
        answered, is_new = await self._commands.answer(may_move_on=bool(post.message)), False
        if post.message:
            sending = Sending(self._caller, self._commands, session, post)
            self._number, is_new = await sending.run()
            if not (is_new or answered):
                # The message was already queued, so a refusal is the user's answer after all.
                answered = await self._commands.answer(may_move_on=False)
            if answered and not (is_new or dialect.restates):
                # No later snapshot will show this page the rest of the turn that it has answered.
                self._number = answered[0].turn or self._number
            self._unwatched_turns = sending.earlier_turns | {wait.turn for wait in answered}
            self._missed_turns = bool(session.active_turn or sending.earlier_turns)
        elif answered and dialect.restates:
            self._number = answered[0].turn
        elif not dialect.restates:
            self._number = post.held.turn
        self._answered = {wait.id for wait in answered}
        # An end user is not shown a call's result, though their own page gave it.
        calls = (call_id_of(wait) for wait in answered if wait.client_tool.for_user)
        self._results = {call_id: post.answers[call_id].text for call_id in calls}
        self._must_restate = dialect.restates and not (is_new or (answered and not post.message))
        if not is_new:
            await self._catch_up(session)
        # Only the session knows which waits are open, since a fork ends some with no event.
        folded = self._transcript.waits
        self._transcript.waits = {wait.id: folded.get(wait.id, wait) for wait in session.waits}
        if post.message and session.status != pb.SESSION_STATUS_RUNNING:
            # A message that is posted again is older than the waits that it has caught up with.
            self._passed_waits = self._transcript.waits.keys() - folded.keys()
        dialect.held = Held(self._number)
        if held := self._transcript.turns.get(post.held.turn):
            dialect.held = post.held.within(held)
        # The stream may now last for hours.
        post.message, post.answers, post.tools, post.secrets, post.held = None, {}, None, {}, Held()
        post.earlier = {}
        self._caller.posted.set(sum(map(len, self._results.values())))
        if self._number or dialect.restates:
            dialect.begin(post)
        if not self._number:
            await self.end_without_turn()
            raise Enough

    async def end_without_turn(self) -> None:
        if self._dialect.restates:
            self._dialect.restate([], None, {"complete": True})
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
        if not (turn.has_started or turn.result):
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
        passed = {wait.turn for wait in asked if wait.id in self._passed_waits}
        for number in passed | (self._unwatched_turns & {wait.turn for wait in asked}):
            with despite("TURN_NOT_ACTIVE"):
                await self._commands.submit(cancel={"turn": number})
            self._answered.update(wait.id for wait in asked if wait.turn == number)

    async def _hand_over(self, turn: Turn, waits: list[pb.Wait]) -> None:
        """A call is claimed first, so that neither a reload nor a second tab runs it again."""
        for wait in waits:
            if not wait.client_tool.claimed:
                # A hang-up must not hide whether the claim was made.
                claim = self._claims[wait.id] = asyncio.create_task(self._commands.claim(wait))
                stage = Stage.HANDED if await asyncio.shield(claim) else Stage.RUNNING
                turn.draw(turn.calls[call_id_of(wait)], stage)

    async def _restate(self, turn: Turn) -> None:
        self._must_restate = False
        turns, paging = await history(
            self._caller, self._post.session_id, Span(self._cursor), may_review=self._may_review
        )
        turns[turn.number] = turn
        in_order = [turns[number] for number in sorted(turns)]
        await sliced(self._dialect.restate, in_order, turn, paging)

    def _cause_of_delay(self, turn: Turn) -> str | None:
        waits = [wait for wait in self._transcript.waits.values() if wait.turn == turn.number]
        if turn.result:
            return None
        if self._status == pb.SESSION_STATUS_PAUSED:
            return "resume"
        if not turn.has_started:
            return "earlier-answer" if self._asked() else "earlier-turn"
        if any(wait.HasField("outage") for wait in waits):
            return "model"
        if self._status == pb.SESSION_STATUS_RUNNING or any(w.id in self._answered for w in waits):
            return None
        return "secrets" if any(wait.secret.for_user for wait in waits) else "staff"
