"""Slash commands. Each one is turned into calls to the server, so none reaches the model."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from sojourn import v1 as pb
from sojourn._errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, invalid
from sojourn._messages import Secrets
from sojourn._reply import Reply, enum_word
from sojourn._session.journal import Journal
from sojourn._session.loops import Loops
from sojourn._session.management import Management
from sojourn._session.rewinds import Rewinds
from sojourn._session.waits import Waits
from sojourn.choices import choice_lines, chosen

Handler = Callable[..., Awaitable[str]]

MAX_HITS = 20
_SLASH = re.compile(r"(/\w+)(?:\s+(.*))?", re.DOTALL)
_STARTS_TURN = ("/retry", "/edit", "/regenerate")


@dataclass(frozen=True)
class ChatReply:
    """The answer to one line of a chat."""

    text: str
    """What to show: a command's output, or the model's reply and any question that it asks."""
    session_id: str
    """Where the chat goes on. It changes with /new and /fork."""
    quit: bool = False
    """Whether the user asked to leave."""
    reply: Reply[Any] | None = None
    """The turn's reply, where the line was a message, an answer, or a command that starts one."""


class _Command(NamedTuple):
    usage: str
    run: Handler


_COMMANDS: dict[str, _Command] = {}


def _command(usage: str) -> Callable[[Handler], Handler]:
    def register(run: Handler) -> Handler:
        _COMMANDS[usage.split()[0]] = _Command(usage, run)
        return run

    return register


def unescape_slash(text: str) -> str:
    """Returns the message that a line stands for, so "//help" becomes "/help"."""
    return re.sub(r"^(\s*)/(?=/\w+(\s|$))", r"\1", text)


class Chat(Rewinds, Waits, Journal, Loops, Management):
    async def chat(self, text: str) -> ChatReply:
        """Runs a slash command, or else sends the text as `call` does. "//" sends one slash.

        While the turn waits on a question, the text answers it, and a number picks a choice.
        After /new and /fork this object stands for the new session.
        """
        reply: Reply[Any]
        line = _SLASH.fullmatch(text.strip())
        name, argument = (line[1].lower(), line[2] or "") if line else ("", "")
        if text.strip().lower() == "/retry":
            reply = await self.retry()
        elif name == "/edit":
            turn, said = _edit_of(argument)
            reply = await self.edit(said, turn=turn)
        elif name == "/regenerate":
            reply = await self.regenerate(_turn_of(name, argument))
        elif text.strip().lower() == "/decline":
            reply = await self.wait((await self._decline_question()).turn)
        elif answer := await self.slash(text):
            return answer
        else:
            reply = await self._say(unescape_slash(text))
        question = _question_among(reply.waits)
        shown = (reply.text, _question_text(question.question) if question else "")
        return ChatReply("\n\n".join(filter(None, shown)), self.id, reply=reply)

    async def _say(self, text: str) -> Reply[Any]:
        # Only a busy session can have a question, so an ordinary line costs no further request.
        try:
            return await self.call(text, only_if_idle=True)
        except FailedPreconditionError as error:
            if error.reason != "SESSION_BUSY":
                raise
        if not (wait := _question_among(await self.questions())):
            return await self.call(text)
        await self.answer(wait, chosen(wait.question.choices, text))
        return await self.wait(wait.turn)

    async def _decline_question(self) -> pb.Wait:
        if not (wait := _question_among(await self.questions())):
            raise FailedPreconditionError("there is no question to decline", "WAIT_NOT_PENDING")
        await self.decline(wait)
        return wait

    async def slash(self, text: str, *, secrets: Secrets = None) -> ChatReply | None:
        """Runs a slash command as `chat` does. Other text gives None, and nothing is sent.

        `secrets` are for the turn that the command starts, if it starts one.
        """
        # The pattern leaves out paths such as /usr/bin, which are ordinary text.
        line = _SLASH.fullmatch(text.strip())
        if not line:
            return None
        name, argument = line[1].lower(), line[2] or ""
        if name not in _COMMANDS:
            message = f"there is no command {name}: see /help, or write /{name} to send it as text"
            raise InvalidArgumentError(message, "UNKNOWN_COMMAND")
        usage, run = _COMMANDS[name]
        takes = usage.removeprefix(name)
        if (argument and not takes) or (takes and not argument and "[" not in takes):
            raise invalid(f"usage: {usage}")
        more = [secrets] if name in _STARTS_TURN else []
        return ChatReply(await run(self, argument, *more), self.id, quit=name == "/quit")

    @_command("/help")
    async def _slash_help(self, _: str) -> str:
        """List the commands."""
        return "\n".join(f"{usage:<34}{purpose}" for usage, purpose in SLASH_COMMANDS.items())

    @_command("/retry")
    async def _slash_retry(self, _: str, secrets: Secrets) -> str:
        """Go on from a turn that failed, or ask a provider that was down again now."""
        await self.cast_retry(secrets=secrets)
        return "Trying again."

    @_command("/edit [#TURN] TEXT")
    async def _slash_edit(self, argument: str, secrets: Secrets) -> str:
        """Send this in place of the last message, or of that turn's."""
        turn, said = _edit_of(argument)
        await self.cast_edit(said, turn=turn, secrets=secrets)
        return ""

    @_command("/regenerate [TURN]")
    async def _slash_regenerate(self, argument: str, secrets: Secrets) -> str:
        """Have the last message, or that turn's, answered afresh."""
        await self.cast_regenerate(_turn_of("/regenerate", argument), secrets=secrets)
        return ""

    @_command("/rewind [TURN]")
    async def _slash_rewind(self, argument: str) -> str:
        """Take back the last turn, or all from that one on."""
        return f"Rewound to before turn {await self.rewind(_turn_of('/rewind', argument))}."

    @_command("/turns")
    async def _slash_turns(self, _: str) -> str:
        """List the turns that are not rewound, with their numbers."""
        turns = [turn async for turn in self.turns() if not turn.rewound]
        return "\n".join(f"{t.number}  {_one_line(t.input.text)}" for t in turns) or "No turns."

    @_command("/decline")
    async def _slash_decline(self, _: str) -> str:
        """Leave the agent's question unanswered."""
        await self._decline_question()
        return "Declined."

    @_command("/calls [cancel ID]")
    async def _slash_calls(self, argument: str) -> str:
        """List the background calls, or cancel one."""
        match argument.split():
            case []:
                calls = (await self.info()).background_calls
                lines = (f"{c.id}  {c.name} {_one_line(c.arguments_json)}" for c in calls)
                return "\n".join(lines) or "No background calls."
            case ["cancel", call_id]:
                await self.cancel_call(call_id)
                return f"{call_id} was cancelled."
        raise invalid(f"usage: {_COMMANDS['/calls'].usage}")

    @_command("/tools")
    async def _slash_tools(self, _: str) -> str:
        """List the model's tools."""
        lines = [f"{tool.name}  {_one_line(tool.description)}" for tool in await self.tools()]
        return "\n".join(lines) or "No tools."

    @_command("/tool NAME")
    async def _slash_tool(self, name: str) -> str:
        """Show a tool and its parameters."""
        for tool in await self.tools():
            if tool.name == name:
                return f"{tool.name}\n{tool.description}\n{tool.parameters_json}"
        raise NotFoundError(f"there is no tool {name!r}: see /tools", "TOOL_NOT_FOUND")

    @_command("/usage")
    async def _slash_usage(self, _: str) -> str:
        """Show the tokens used."""
        state = await self.info()
        if not state.HasField("usage"):
            return "Usage is hidden from end users."
        usage = state.usage
        written = (
            f", {usage.cache_write_tokens:,} written to cache" if usage.cache_write_tokens else ""
        )
        reasoning = f" ({usage.reasoning_tokens:,} reasoning)" if usage.reasoning_tokens else ""
        return (
            f"{usage.input_tokens:,} input tokens ({usage.cached_input_tokens:,} cached{written}), "
            f"{usage.output_tokens:,} output tokens{reasoning}. "
            f"The context holds about {state.context_tokens:,}."
        )

    @_command("/search WORDS")
    async def _slash_search(self, query: str) -> str:
        """Search the whole conversation."""
        lines: list[str] = []
        async for hit in self.search(query):
            if len(lines) == MAX_HITS:
                lines.append(f"These are the newest {MAX_HITS} matches.")
                break
            role = f"{hit.role} (rewound)" if hit.rewound else hit.role
            lines.append(f"{hit.seq}  {role}: {' '.join(hit.snippet.split())}")
        return "\n".join(lines) or "No matches."

    @_command("/info")
    async def _slash_info(self, _: str) -> str:
        """Show the session."""
        state = await self.info()
        facts = {
            "session": state.id,
            "agent": state.agent.name,
            "model": state.agent.profile.model,
            "status": enum_word(pb.SessionStatus, state.status),
            "events": state.last_seq,
            "active turn": state.active_turn,
            "queued turns": len(state.queued_turns),
            "waits": len(state.waits),
            "background": len(state.background_calls),
            "loops": len(state.loops),
            "forked from": state.forked_from.session_id,
        }
        return "\n".join(f"{name:<14}{value}" for name, value in facts.items() if value)

    @_command("/anchor LABEL")
    async def _slash_anchor(self, label: str) -> str:
        """Name this point."""
        return f"Anchor {label} is at {await self.anchor(label)}."

    @_command("/anchors")
    async def _slash_anchors(self, _: str) -> str:
        """List the named points."""
        lines = [f"{anchor.seq}  {anchor.label}" async for anchor in self.anchors()]
        return "\n".join(lines) or "No anchors."

    @_command("/handoff [LABEL]")
    async def _slash_handoff(self, label: str) -> str:
        """Clear the context, keeping a summary."""
        summary = await self.reset(label, summarize=True)
        return f"The context was reset.\n{summary}".strip()

    @_command("/reset [LABEL]")
    async def _slash_reset(self, label: str) -> str:
        """Clear the context."""
        await self.reset(label)
        return "The context was reset."

    @_command("/compact")
    async def _slash_compact(self, _: str) -> str:
        """Summarise the older part of the context."""
        return f"The context is compact.\n{await self.compact()}".strip()

    @_command("/fork [ANCHOR | POSITION]")
    async def _slash_fork(self, at: str) -> str:
        """Go on in a copy of this session."""
        parent = self.id
        fork = await self.fork(int(at) if at.isdecimal() else at or None)
        self._remote = replace(self._remote, id=fork.id)
        return f"Now in session {self.id}, a fork of {parent}."

    @_command("/model [PROVIDER:MODEL]")
    async def _slash_model(self, model: str) -> str:
        """Show or change the model."""
        if model:
            await self.update(model=model)
        return f"The model is {(await self.info()).agent.profile.model}."

    @_command("/loop [INTERVAL TEXT | stop N]")
    async def _slash_loop(self, argument: str) -> str:
        """Repeat a message, as in /loop 5m TEXT; list or stop loops."""
        match argument.split(maxsplit=1):
            case []:
                return "\n".join([_loop_line(loop) async for loop in self.loops()]) or "No loops."
            case ["stop", number] if number.isdecimal():
                await self.stop_loop(int(number))
                return f"Loop {number} was stopped."
            case [every, text] if every != "stop":
                loop = await self.start_loop(text, every=every, unlimited=True, agent_can_stop=True)
                return (
                    f"Loop {loop} runs every {every} until the agent or /loop stop {loop} ends it."
                )
        raise invalid(f"usage: {_COMMANDS['/loop'].usage}")

    @_command("/new")
    async def _slash_new(self, _: str) -> str:
        """Go on in a new session."""
        self._remote = await self._remote.sibling()
        return f"Now in session {self.id}."

    @_command("/quit")
    async def _slash_quit(self, _: str) -> str:
        """Leave. The session stays."""
        return ""


def _turn_of(name: str, argument: str) -> int | None:
    if argument and not re.fullmatch("#?[0-9]{1,9}", argument):
        raise invalid(f"usage: {_COMMANDS[name].usage}")
    return int(argument.removeprefix("#")) if argument else None


def _edit_of(argument: str) -> tuple[int | None, str]:
    named = re.fullmatch(r"#([0-9]{1,9})(?:\s+(.*))?", argument, re.DOTALL)
    if not (text := named[2] if named else argument):
        raise invalid(f"usage: {_COMMANDS['/edit'].usage}")
    return int(named[1]) if named else None, text


def _question_among(waits: Iterable[pb.Wait]) -> pb.Wait | None:
    """A background call's question may come at any time, so a line is not taken for its answer."""
    return next((wait for wait in waits if wait.HasField("question") and wait.turn), None)


def _question_text(question: pb.QuestionWait) -> str:
    form = [f"Answer with JSON that fits {question.schema_json}"] if question.schema_json else []
    return "\n".join([question.text, *choice_lines(question.choices), *form])


def _loop_line(loop: pb.Loop) -> str:
    status = enum_word(pb.LoopStatus, loop.status)
    return f"{loop.number}  {status}, {loop.iterations} done: {_one_line(loop.spec.input.text)}"


def _one_line(text: str) -> str:
    return text.strip().partition("\n")[0][:100]


SLASH_COMMANDS = MappingProxyType({usage: run.__doc__ or "" for usage, run in _COMMANDS.values()})
"""Each command's usage and purpose, for help and completion."""
