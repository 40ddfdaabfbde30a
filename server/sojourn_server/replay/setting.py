"""The session in which one turn is replayed: the present config, under what its client chose."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from sojourn import v1 as pb
from sojourn_server.config.fields import TOOL_NAME
from sojourn_server.core import overrides
from sojourn_server.core.context.messages import Message, message_of
from sojourn_server.core.context.prompt import Entry, Selection
from sojourn_server.core.policy import Policy
from sojourn_server.core.restrictions import limits_of, set_limits
from sojourn_server.core.session import spec
from sojourn_server.core.state import State
from sojourn_server.models.history import with_outcomes_as_results
from sojourn_server.replay.recording import Recording


@dataclass(frozen=True, slots=True)
class ClientSettings:
    """All of a recorded session's settings that did not come from the config."""

    chosen: pb.AgentSpec
    """The agent's name, and what the client set besides its restrictions."""
    restrictions: pb.Restrictions
    metadata: dict[str, str]
    owner: str
    is_child: bool
    unattributed: pb.AgentSpec | None
    """The whole spec, where the recording does not say which parts of it a client had set."""

    @classmethod
    def of(cls, state: State) -> Self:
        chosen = pb.AgentSpec(name=state.agent.name)
        overrides.carry(state.agent, chosen)
        return cls(
            chosen,
            copy.deepcopy(state.restrictions),
            dict(state.metadata),
            state.owner,
            is_child=state.born_under is not None,
            unattributed=state.agent if overrides.is_unrecorded(state.agent) else None,
        )

    def agent(self, policy: Policy) -> pb.AgentSpec:
        """What a client would ask for today. The server refuses it if the config forbids that."""
        wanted, name = copy.deepcopy(self.chosen), self.chosen.name
        if name not in policy.config.agents:
            return wanted
        usual = spec.configured_spec(name, policy.config.agents[name])
        bound = spec.within(policy, usual, self.restrictions).agent
        if bound.tools != usual.tools:
            wanted.tools.CopyFrom(bound.tools)
        set_limits(wanted, dict(limits_of(bound).items() - limits_of(usual).items()))
        if providers := self.providers(policy):
            wanted.providers.CopyFrom(providers)
        if self.restrictions.overrides.HasField("output_schema_json"):
            wanted.output_schema_json = bound.output_schema_json
        elif self.unattributed and self.unattributed.output_schema_json:
            wanted.output_schema_json = (
                usual.output_schema_json or self.unattributed.output_schema_json
            )
        return wanted

    def providers(self, policy: Policy) -> pb.ProviderNames | None:
        """The only providers that may be sent this conversation, where it has such a limit."""
        if not self.restrictions.overrides.HasField("providers"):
            return None
        names = self.restrictions.overrides.providers.names
        return pb.ProviderNames(names=[name for name in names if name in policy.config.providers])


def history(recording: Recording, earlier: Selection) -> list[pb.HistoryMessage]:
    """The messages that the model was sent, as a client would bring them in."""
    stored = [message_of(recording.events[seq - 1]) or pb.Input() for seq in earlier.seqs]
    shown, _ = earlier.shown(stored)
    return list(_brought_in(recording, list(shown.values())))


def _brought_in(recording: Recording, messages: list[Message]) -> Iterator[pb.HistoryMessage]:
    for entry in with_outcomes_as_results([Entry(message) for message in messages]):
        match entry.message:
            case pb.Input(text=text, attachments=files):
                yield pb.HistoryMessage(role="user", text=text, attachments=recording.files(files))
            case pb.AssistantMessage(text=text, tool_calls=calls):
                yield pb.HistoryMessage(role="assistant", text=text, tool_calls=map(_named, calls))
            case pb.ToolResult() as stored:
                result = recording.as_returned(stored)
                result.call_id = stored.call_id
                if result.outcome == pb.TOOL_OUTCOME_PENDING:
                    result.outcome = pb.TOOL_OUTCOME_SUCCEEDED
                yield pb.HistoryMessage(role="tool", results=[result])


def _named(call: pb.ToolCall) -> pb.ToolCall:
    """A model can invent a name that no history may hold."""
    name = call.name if TOOL_NAME.fullmatch(call.name) else "unknown"
    return pb.ToolCall(id=call.id, name=name, arguments_json=call.arguments_json)
