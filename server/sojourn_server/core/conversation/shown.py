"""The one list of what an end user may be shown. Whatever is not in it is hidden.

Each message of the schema has the names of its fields that are shown. A field that is a message
is shown as its own entry says, unless dots name the parts to show here. A message with no entry
shows only that it is there, and a list leaves out the items that show nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.waits import is_for_user


class When(NamedTuple):
    """Fields that are shown only where their message meets a condition."""

    holds: Callable[[Any], object]
    fields: str


def _is_clients_message(event: pb.Event) -> bool:
    """A workflow's input and a parent's task come from no command."""
    if event.HasField("turn_queued"):
        if event.turn_queued.loop or event.turn_queued.call_id:
            return False
    elif not event.HasField("turn_steered"):
        return False
    return bool(event.actor or event.command_id or event.turn_queued.brought_in)


def _has_news(update: pb.Update) -> bool:
    delta = update.delta
    return bool(delta.text or delta.restart or delta.reasoning_shown)


PAGE_COMMAND = "chat-page:"
"""Begins the id of a command that holds a chat page's own id for its message."""

PLAIN_REFUSALS = frozenset(
    """
    ALREADY_ATTACHED ALREADY_CLAIMED BAD_REQUEST CALL_NOT_PENDING COMMAND_ID_REUSED CURSOR_PAST_END
    EMPTY_INPUT INVALID_ARGUMENT MISSING_SCOPE NOT_ATTACHED NOT_CLAIMED SESSION_BUSY SESSION_EXISTS
    TOKEN_EXPIRED TOKEN_RESTRICTED TURN_NOT_ACTIVE TURN_NOT_FOUND TURN_NOT_RETRYABLE
    TURN_NOT_REWINDABLE TURN_REWOUND REWIND_OVERTAKEN UNREADABLE_FILE
    TOKEN_CHANGED TOKEN_REVOKED TOO_LARGE USER_MEMORY_LIMIT USER_STORAGE_QUOTA TOO_MANY_RELEASES
    SESSION_MISMATCH WAIT_NOT_PENDING WORKFLOW_NOT_FOUND WRONG_WAIT_KIND
    """.split()  # noqa: SIM905
)
"""The refusals whose words are only about the request. Every other failure gets stock words."""

SHOWN: dict[str, list[str | When]] = {
    "Timestamp": ["seconds nanos"],
    "Duration": ["seconds nanos"],
    "Failure": ["code reason retry_delay"],
    # What is said.
    "Input": ["text attachments"],
    "Attachment": ["media_type blob_id size name"],
    "AssistantMessage": [
        "text tool_calls finish_reason sources",
        When(lambda reply: reply.reasoning_shown, "reasoning reasoning_shown"),
    ],
    "Source": ["url title start end"],
    "Delta": [
        "turn text restart",
        When(lambda delta: delta.reasoning_shown, "reasoning reasoning_shown"),
    ],
    # Calls and waits.
    "ToolCall": ["id name", When(lambda call: call.shown, "arguments_json incomplete shown")],
    "ToolResult": [
        "call_id outcome",
        When(lambda result: result.shown, "content attachments shown"),
    ],
    "ToolProgress": ["call_id done total", When(lambda progress: progress.shown, "message shown")],
    "ToolDefinition": [
        When(lambda tool: tool.for_user, "name description parameters_json for_user")
    ],
    "ClientTool": [When(lambda tool: tool.for_user, "name description parameters_json for_user")],
    "Wait": [
        "id turn child_session_id question client_tool outage secret",
        When(is_for_user, "expire_time"),
    ],
    "QuestionWait": ["call.id text choices schema_json"],
    "SecretWait": [When(lambda wanted: wanted.for_user, "call.id call.name names for_user")],
    "ClientToolWait": [
        "call.id claimed",
        When(lambda offer: offer.for_user, "call.name call.arguments_json for_user"),
    ],
    # Events. One that is hidden keeps its position, so that cursors have no gaps.
    "Event": [
        """
        seq time turn whole_blob_id session_created session_forked session_paused session_resumed
        session_faulted handed_off context_reset.for_iteration turn_queued.loop turn_queued.retry_of
        turn_queued.call_id turn_started turn_recovered turn_finished reply_started
        assistant_message tool_started tool_finished call_deferred wait_started wait_updated
        wait_ended annotated turn_queued.brought_in turns_rewound history_brought_in
        message_redacted owner_set
        """,
        When(lambda event: event.feedback_given.by_user, "feedback_given"),
        When(_is_clients_message, "turn_queued.input turn_steered"),
        When(lambda event: event.command_id.startswith(PAGE_COMMAND), "command_id"),
    ],
    "SessionCreated": ["agent owner annotations"],
    "OwnerSet": ["owner"],
    "Annotated": ["values removed"],
    "FeedbackGiven": ["turn rating comment by_user"],
    "TurnsRewound": ["last_turn"],
    "HistoryBroughtIn": ["turns"],
    "MessageRedacted": ["seq seqs reasoning_through"],
    "SessionForked": ["parent"],
    "SessionPaused": ["by_user"],
    "SessionFaulted": ["dropped"],
    "HandedOff": ["agent from_agent"],
    "TurnSteered": ["input after_step"],
    "TurnFinished": ["result"],
    "ToolStarted": ["call expire_time"],
    "ToolFinished": ["result"],
    "CallDeferred": ["result.call_id result.outcome"],
    "WaitStarted": ["wait"],
    "WaitUpdated": ["wait"],
    "WaitEnded": ["wait_id outcome answer"],
    # Where things stand.
    "Session": [
        """
        id owner agent status last_seq active_turn queued_turns waits last_result loops create_time
        update_time forked_from clipped workflow background_calls annotations activity_time brief
        workflow_status
        """
    ],
    "AgentSpec": ["name client_tools"],
    "Lineage": ["session_id seq"],
    "TurnResult": ["status text output_json finish_reason failure"],
    "Feedback": ["rating comment time by_user"],
    "Loop": ["number status iterations turn"],
    "Workflow": ["id name status waits result last_seq clipped turn"],
    # These three are made from events that have been through this list.
    "Turn": [
        "number status input result create_time end_time clipped retry_of call_id",
        "rewound brought_in",
        When(lambda turn: turn.feedback.by_user, "feedback"),
    ],
    "SearchHit": ["seq turn role snippet time rewound"],
    "SessionMatch": ["session hit by_stems"],
    "ReadBlobResponse": ["data"],
    # Streams and responses.
    "Update": ["attached ack event rested progress", When(_has_news, "delta")],
    "Ack": [
        "command_id turn seq duplicate failure.code failure.reason failure.retry_delay",
        When(lambda ack: ack.failure.reason in PLAIN_REFUSALS, "failure.message"),
    ],
    "Rested": ["status last_seq"],
    "ConverseResponse": ["updates"],
    "WatchSessionResponse": ["updates"],
    "SubmitResponse": ["ack"],
    "RunTurnResponse": ["turn session"],
    "CreateSessionResponse": ["session"],
    "GetSessionResponse": ["session"],
    "ForkSessionResponse": ["session"],
    "ListSessionsResponse": ["sessions next_page_token"],
    "ListTurnsResponse": ["turns next_page_token"],
    "ListEventsResponse": ["events last_seq"],
    "ListToolsResponse": ["tools"],
    "ListLoopsResponse": ["loops next_page_token"],
    "SearchSessionResponse": ["hits next_page_token"],
    "SearchSessionsResponse": ["matches damaged_session_ids next_page_token"],
    "GetWorkflowResponse": ["workflow"],
}
