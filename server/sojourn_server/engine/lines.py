"""Connects a running tool to its session's clients: its progress, and its questions."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from sojourn import v1 as pb
from sojourn.context import MAX_PROGRESS_CHARS
from sojourn.progress import PacedLine
from sojourn.text import without_values
from sojourn_server.core.calls.questions import Ask, DropQuestion
from sojourn_server.core.input import Input
from sojourn_server.core.state import State
from sojourn_server.errors import Fault
from sojourn_server.store import StoreError

_STORE_RETRY = 0.5
log = logging.getLogger(__name__)


class Mailbox(Protocol):
    """Takes inputs for a session."""

    def post(self, item: Input[Any]) -> None: ...

    def ask(self, item: Ask) -> Awaitable[pb.WaitEnded]: ...


class ProgressBoard:
    """The latest progress of each of a session's running calls. None of it is stored."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self.count = 0
        """How many have been posted. A reader that has seen so many has nothing to fetch."""
        self._announce = announce
        self._latest: dict[str, tuple[int, pb.ToolProgress]] = {}

    def post(self, call_id: str, progress: pb.ToolProgress) -> None:
        progress.call_id, progress.message = call_id, progress.message[:MAX_PROGRESS_CHARS]
        progress.DiscardUnknownFields()
        self.count += 1
        self._latest[call_id] = self.count, progress
        self._announce()

    def since(self, count: int) -> list[pb.ToolProgress]:
        return [progress for number, progress in self._latest.values() if number > count]

    def drop_ended(self, state: State) -> None:
        if self._latest:
            running = state.working_calls
            self._latest = {name: each for name, each in self._latest.items() if name in running}


class ToolLine(PacedLine):
    def __init__(
        self,
        began: int,
        call_id: str,
        board: ProgressBoard,
        session: Mailbox,
        secrets: Sequence[str],
        *,
        can_ask: bool,
        shown: bool = False,
    ) -> None:
        super().__init__(self._post)
        self.can_ask = can_ask
        self._shown = shown
        self._began = began
        self._call_id = call_id
        self._board: ProgressBoard | None = board
        self._session: Mailbox | None = session
        self._secrets = secrets
        self._numbers = itertools.count(1)
        self._one_at_a_time = asyncio.Lock()

    def close(self) -> None:
        """The call has ended. Its thread may run on, and must not keep the session in memory."""
        self._board = self._session = None

    def _post(self, progress: pb.ToolProgress) -> None:
        if self._board:
            progress.message = without_values(progress.message, self._secrets)
            progress.shown = self._shown
            self._board.post(self._call_id, progress)

    async def ask(self, question: pb.QuestionWait) -> pb.WaitEnded:
        question.text = without_values(question.text, self._secrets)
        question.schema_json = without_values(question.schema_json, self._secrets)
        question.choices[:] = [without_values(each, self._secrets) for each in question.choices]
        async with self._one_at_a_time:
            asked = Ask(self._began, next(self._numbers), question)
            while self.can_ask and self._session:
                try:
                    return await self._session.ask(asked)
                except asyncio.CancelledError:
                    if self._session:
                        self._session.post(DropQuestion(self._began))
                    raise
                except StoreError:
                    await asyncio.sleep(_STORE_RETRY)
                except Fault as fault:
                    log.warning("a tool's question was not asked: %s", fault.message)
                    break
        return await super().ask(question)
