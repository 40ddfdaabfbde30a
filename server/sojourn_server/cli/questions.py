"""Puts a session's waits to the user, and reads the answers."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import sojourn
from sojourn import v1 as pb
from sojourn.choices import chosen
from sojourn_server.cli.narrator import Voice
from sojourn_server.cli.options import parse_arguments
from sojourn_server.cli.output import exact, exact_lines
from sojourn_server.cli.waits import choices_shown, command_for, needs_person, subject
from sojourn_server.cli.words import call_of

_CALL_ANSWERS = "y approves, n denies, n: WHY says why, e: JSON approves with other arguments."
_TEXT_ANSWERS = "y approves, n denies, n: WHY says why."
_DOUBT_ANSWERS = "retry runs it again, done: RESULT or failed: WHY tells the model."
_QUESTION_ANSWERS = "Type the answer, or /decline."
_SECRET_ANSWERS = "y gives it the secrets of this chat."
_ASIDE = "The chat goes on meanwhile, so put /answer before the answer."

# Only a bare yes approves, so that "yes, but..." approves nothing.
_YES = re.compile(
    r"(y|yes|yep|yeah|ok|okay|approved?)([,\s]+(please|thanks|thank you))?[.!]*", re.IGNORECASE
)
_DENIAL = "n|nope|deny|denied|reject|rejected"
# A comment after "no" needs a mark before it, since "no problem" denies nothing.
_NO = re.compile(
    rf"(?:(?:no|no thanks|no thank you|{_DENIAL})(?:$|\s*[,:;.!–—，：；。！]+|\s+-+|-+\s)"  # noqa: RUF001
    rf"|(?:{_DENIAL})\s|no\s(?=(?:because|too)\s))(?P<why>.*)",
    re.IGNORECASE | re.DOTALL,
)


class Asked:
    """A wait that the user has been shown, with the part of its answer that they have given."""

    def __init__(
        self,
        session: sojourn.AsyncSession,
        wait: pb.Wait,
        say: Callable[[Voice, str], None],
        secrets: Mapping[str, str],
    ) -> None:
        self._secrets = secrets
        self._can_give = any(name in secrets for name in wait.secret.names)
        self.wait = wait
        self._session = session
        self._say = say
        self._begin_form()

    def _begin_form(self) -> None:
        self._form = None
        if schema_json := self.wait.question.schema_json:
            # This is imported late because it loads a validator.
            from sojourn_server.cli.forms import Form

            self._form = Form(schema_json)

    async def show(self, client: sojourn.AsyncClient) -> None:
        wait = self.wait
        about = exact_lines(await subject(client, self._session.id, wait))
        if wait.HasField("question"):
            fields = self._form.prompt() if self._form else choices_shown(wait)
            lines = [about, *fields, _QUESTION_ANSWERS]
        elif wait.HasField("reconcile"):
            lines = [f"Did this take effect? {about}", _DOUBT_ANSWERS]
        elif wait.HasField("secret"):
            how = _SECRET_ANSWERS if self._can_give else command_for(self._session.id, wait)
            lines = [f"{about} needs the secret {exact(', '.join(wait.secret.names))}.", how]
        else:
            answers = _CALL_ANSWERS if wait.review.HasField("call") else _TEXT_ANSWERS
            lines = [f"Approve {about}", *([exact(wait.reason)] if wait.step else ()), answers]
        if not wait.turn:
            lines = [f"{exact(call_of(wait).name)} waits in the background.", *lines]
            lines += [_ASIDE] if self._can_give or not wait.HasField("secret") else []
        self._say("question", "\n  ".join(lines))

    async def answer(self, line: str) -> bool:
        """Takes the line if it is an answer, or a part of one, and says whether it was."""
        match self.wait.WhichOneof("kind"):
            case "review":
                return await self._review(line.strip())
            case "reconcile":
                return await self._reconcile(line)
            case "secret":
                return await self._give_secrets(line.strip())
        return await self._reply(line)

    async def _give_secrets(self, line: str) -> bool:
        """The call may be another person's, so it gets this chat's secrets only on a yes."""
        if agreed := self._can_give and bool(_YES.fullmatch(line)):
            await self._session.give_secrets(self.wait, self._secrets)
        return agreed

    async def _review(self, line: str) -> bool:
        verb, _, arguments = line.partition(":")
        if _YES.fullmatch(line):
            await self._session.approve(self.wait, secrets=self._secrets)
        elif denial := _NO.fullmatch(line):
            await self._session.deny(self.wait, comment=denial["why"].strip())
        elif verb.strip().lower() in ("e", "edit"):
            edited = parse_arguments(arguments)
            await self._session.approve(self.wait, arguments=edited, secrets=self._secrets)
        else:
            return False
        return True

    async def _reconcile(self, line: str) -> bool:
        verb, _, rest = (part.strip() for part in line.partition(":"))
        match verb.lower(), rest:
            case "retry", "":
                await self._session.retry_tool(self.wait)
            case "done" | "failed" as outcome, result:
                failed = outcome == "failed"
                await self._session.give_result(self.wait, result or outcome, is_error=failed)
            case _:
                return False
        return True

    async def _reply(self, line: str) -> bool:
        if line.strip().lower() == "/decline":
            await self._session.decline(self.wait)
        elif self._form:
            await self._fill_in(sojourn.unescape_slash(line))
        elif line.strip():
            text = chosen(self.wait.question.choices, sojourn.unescape_slash(line))
            await self._session.answer(self.wait, text)
        else:
            return False
        return True

    async def _fill_in(self, line: str) -> None:
        assert self._form
        self._form.take(line)
        if (text := self._form.answer) is None:
            self._say("question", "\n  ".join(self._form.prompt()))
            return
        # Fields that each fit may not fit together, and the form is then asked again.
        self._begin_form()
        try:
            await self._session.answer(self.wait, text)
        except sojourn.InvalidArgumentError as error:
            self._say("error", error.message)
            self._say("question", "\n  ".join(self._form.prompt()))


class OnShow(NamedTuple):
    """What the user was last asked, while it is pending."""

    of_turn: Asked | None = None
    """This holds the turn up, so the next line is its answer."""
    of_background: Asked | None = None
    """This holds nothing up, so only /answer answers it."""


class Questions:
    """Asks one thing at a time for the turn, and one for the calls in the background."""

    def __init__(
        self,
        client: sojourn.AsyncClient,
        session: sojourn.AsyncSession,
        say: Callable[[Voice, str], None],
        secrets: Mapping[str, str],
    ) -> None:
        self.on_show = OnShow()
        self._secrets = secrets
        self._client = client
        self._session = session
        self._say = say

    async def ask(self, waits: Mapping[str, pb.Wait]) -> None:
        of_background = await self._next(self.on_show.of_background, waits, in_turn=False)
        of_turn = await self._next(self.on_show.of_turn, waits, in_turn=True)
        self.on_show = OnShow(of_turn, of_background)

    async def _next(
        self, asked: Asked | None, waits: Mapping[str, pb.Wait], *, in_turn: bool
    ) -> Asked | None:
        is_open = asked is not None and asked.wait.id in waits
        if asked and is_open and not self._is_beyond_us(asked.wait):
            return asked
        askable = (w for w in waits.values() if bool(w.turn) == in_turn and needs_person(w))
        # A wait that this chat cannot answer must not hide one that it can.
        if not (wait := min(askable, key=self._is_beyond_us, default=None)):
            return None
        if is_open and self._is_beyond_us(wait):
            return asked
        asked = Asked(self._session, wait, self._say, self._secrets)
        await asked.show(self._client)
        return asked

    def _is_beyond_us(self, wait: pb.Wait) -> bool:
        return wait.HasField("secret") and self._secrets.keys().isdisjoint(wait.secret.names)
