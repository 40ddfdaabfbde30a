"""The scopes of every RPC and command. Any one will do, and what is not listed is refused."""

import typing

from sojourn_server.config.access import Scope

EVERY_SCOPE: tuple[Scope, ...] = typing.get_args(Scope)

_GRANTS: dict[tuple[Scope, ...], str] = {
    EVERY_SCOPE: "ServerReflectionInfo",
    ("chat", "review", "configure", "admin"): """
        Converse WatchSession GetSession ListTurns ListEvents ReadBlob ListTools SearchSession
        ListAnchors ListLoops GetWorkflow""",
    ("chat", "review", "configure"): "Submit resume",
    ("chat", "configure"): "CreateSession ForkSession cancel pause signal steer_participant",
    ("chat", "review"): "tool_result",  # the first for client tools, the second to reconcile
    ("chat",): "RunTurn send steer reset compact anchor claim_tool",
    ("review",): "GetHeldReply review retry_tool",
    ("review", "admin"): "WatchSessions",
    ("configure",): """
        PreviewRequest StartWorkflow update_agent set_client_tools replace_participant
        start_loop pause_loop resume_loop stop_loop run_loop retry_loop""",
    ("admin",): """
        ListSessions DeleteSession ExportSession ImportSession ListMemories DeleteMemories""",
    ("operate",): "DeliverDue",
}
SCOPES = {name: scopes for scopes, names in _GRANTS.items() for name in names.split()}

# These choose among what the agent has. Every other option changes what it is or trusts.
CHAT_OPTIONS = frozenset({"allow_tools", "deny_tools", "skills"})
