"""The scopes of every RPC. Any one will do, and an RPC that is not listed is refused.

A command declares its own scopes, beside its decision in the core.
"""

from sojourn_server.config.access import Scope
from sojourn_server.core.authority import EVERY_SCOPE

_GRANTS: dict[tuple[Scope, ...], str] = {
    EVERY_SCOPE: "ServerReflectionInfo",
    ("chat", "review", "configure", "admin", "user"): """
        Converse WatchSession GetSession ListTurns ListEvents ReadBlob ListTools SearchSession
        ListAnchors ListLoops GetWorkflow""",
    ("chat", "review", "configure", "user"): "Submit",
    ("chat", "configure", "user"): "CreateSession ForkSession",
    ("chat", "user"): "RunTurn",
    ("review",): "GetHeldReply",
    ("review", "admin"): "WatchSessions",
    ("configure",): "PreviewRequest PreviewUpdate StartWorkflow",
    ("configure", "admin"): "ReadModelRequest",
    ("admin", "user"): "ListSessions SearchSessions DeleteSession",
    ("admin",): "ExportSession ImportSession ListMemories DeleteMemories Erase RedactMessage",
    ("admin", "operate"): "ListUsage",
    ("operate",): "DeliverDue ReloadConfig",
    ("work",): "Work",
}
SCOPES = {name: scopes for scopes, names in _GRANTS.items() for name in names.split()}
