"""The [webhooks.NAME] sections."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from sojourn_server.config.fields import Bindable, Count, Seconds

EventType = Literal[
    "wait",
    "wait.review",
    "wait.question",
    "wait.client_tool",
    "wait.reconcile",
    "wait.secret",
    "turn",
    "turn.completed",
    "turn.failed",
    "turn.cancelled",
    "workflow",
    "workflow.completed",
    "workflow.failed",
    "workflow.cancelled",
]
"""A type, or the word before the dot for all that begin with it."""


class Topic(NamedTuple):
    """What decides whether a webhook is told of an event."""

    type: str
    tenant: str
    agent: str | None
    workflow: str | None
    """A session has either an agent or a workflow."""


class Webhook(Bindable, frozen=True):
    url: str = ""
    url_env: str = ""
    secret_env: str = ""
    secret_file: str = ""
    events: Annotated[tuple[EventType, ...], msgspec.Meta(min_length=1)] | None = None
    agents: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] | None = None
    workflows: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] | None = None
    timeout: Seconds = 15
    patience: Seconds = 3 * 86_400
    max_backlog: Count = 100_000

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.url_env):
            raise ValueError("give either url or url_env")
        if bool(self.secret_env) == bool(self.secret_file):
            raise ValueError("give either secret_env or secret_file")

    def covers(self, topic: Topic) -> bool:
        if self.events and not {topic.type, topic.type.partition(".")[0]} & {*self.events}:
            return False
        is_listed = topic.agent in (self.agents or ()) or topic.workflow in (self.workflows or ())
        return self.serves(topic.tenant) and (is_listed or not (self.agents or self.workflows))
