"""A request to a model, and the choice of the messages and files that go into it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sojourn import v1 as pb
from sojourn_server.config.agents import Agent
from sojourn_server.core.context.messages import (
    Message,
    carried_over,
    shown_files,
    shown_size,
    withdrawn,
    without_files,
)
from sojourn_server.core.context.standing import NO_INSTRUCTIONS, NO_TOOLS, Instructions, ToolList
from sojourn_server.core.state import State
from sojourn_server.hooks import Context

FILES_BUDGET = 22 * 1024 * 1024
"""How many bytes of earlier files are sent again. Encoded, it is about the most that APIs take."""


@dataclass(slots=True)
class Entry:
    """One message of the history. It lives as long as the session stays in memory.

    Attachments hold their `data`. Each call of an AssistantMessage is followed by exactly one
    ToolResult, in any order, before anything else. Nothing more is promised: two Inputs may
    adjoin, an Input may follow a ToolResult, and an AssistantMessage may be blank.
    """

    message: Message
    cache: object = None
    """The dialect's wire form of the message, so that it is not encoded again for each request."""
    most_tokens: int = 0
    """Its size, erring high, once that has been worked out."""


@dataclass(slots=True)
class LastRequest:
    """Where a dialect keeps the messages of a session's last request, to go on from them."""

    layout: object = None


@dataclass(slots=True)
class Prompt:
    profile: pb.Profile
    instructions: str
    entries: Sequence[Entry]
    tools: Sequence[pb.ToolDefinition] = NO_TOOLS
    output_schema_json: str = ""
    cache_key: str = ""
    """It is stable for one conversation, for providers that route their prompt cache by a key."""
    fallback_models: Sequence[str] = ()
    agent: str = ""
    """Set for a turn's own requests, which carry that agent's request options and hosted tools."""
    settings: Agent | None = None
    """That agent's section of the config, which holds its request options."""
    hosted_tools: frozenset[str] = frozenset()
    """The names of the tools among those options, and the provider's, that the turn may use."""
    context: Context | None = None
    """Whose request it is. A provider whose key comes from a function passes it this."""
    opening: object = None
    """It stays the same while each of a conversation's requests is the start of the next."""
    is_probe: bool = False
    """Such a probe runs no hosted tool, and its failure is not looked into with more probes."""
    extra_instructions: str = ""
    """The part of the instructions that is the turn's own."""
    provided_from: int | None = None
    """Where in the instructions the part of context providers begins, if they gave any."""
    files_left_out: bool = False
    """Whether `without_earlier_files` made it."""
    standing: Instructions | None = None
    """The start of the instructions, which other requests have too."""
    last_request: LastRequest | None = None

    def __post_init__(self) -> None:
        self.tools = ToolList.of(self.tools)

    @property
    def tool_list(self) -> ToolList:
        return ToolList.of(self.tools)

    @property
    def fixed_size(self) -> int:
        """About how many bytes it takes besides its messages."""
        return len(self.instructions) + self.tool_list.size

    def split_instructions(self) -> tuple[Instructions, str]:
        """The part that stands, and the rest."""
        text, standing = self.instructions, self.standing
        if standing and (text is standing.text or text.startswith(standing.text)):
            return standing, text[len(standing.text) :]
        return NO_INSTRUCTIONS, text


@dataclass(slots=True)
class Selection:
    """Which events of the journal a model is sent."""

    seqs: list[int]
    shortened: frozenset[int] = frozenset()
    erased: frozenset[int] = frozenset()
    files_from: int = 0
    """No files go with the messages before the reply at this position."""
    carried: frozenset[int] = frozenset()
    """Those that outlasted a compaction, and are sent as the user's."""

    @classmethod
    def of(cls, state: State, more: Sequence[int] = (), files_from: int = 0) -> "Selection":
        context = state.context
        shortened, erased = frozenset(context.shortened), frozenset(context.erased)
        carried = frozenset(context.carried)
        return cls([*context.seqs, *more], shortened, erased, files_from, carried)

    def shown(self, messages: Sequence[Message]) -> tuple[dict[int, Message], int]:
        """Takes the message of each position, and gives what the model sees of each.

        It also says how many messages lose their files. The newest files are kept first.
        """
        shown, left_out, room, answered = {}, 0, FILES_BUDGET, False
        for seq, message in zip(reversed(self.seqs), reversed(messages), strict=True):
            if seq in self.carried:
                message = carried_over(message)
            if seq in self.shortened:
                if (rest := withdrawn(message, whole=seq in self.erased)) is None:
                    continue
                message = rest
            elif isinstance(message, pb.AssistantMessage):
                answered, room = True, -1 if seq == self.files_from else room
            elif files := shown_files(message):
                size = sum(map(shown_size, files))
                if answered and size > room:
                    message, left_out, room = without_files(message), left_out + 1, -1
                else:
                    room -= size
            shown[seq] = message
        return dict(reversed(shown.items())), left_out


def without_earlier_files(prompt: Prompt) -> Prompt | None:
    """The prompt without the files from before the model's last reply, if it has any."""
    messages = [entry.message for entry in prompt.entries]
    replies = (at for at, each in enumerate(messages) if isinstance(each, pb.AssistantMessage))
    answered = max(replies, default=0)
    if not any(map(shown_files, messages[:answered])):
        return None
    earlier = [Entry(without_files(message)) for message in messages[:answered]]
    return replace(prompt, entries=[*earlier, *prompt.entries[answered:]], files_left_out=True)
