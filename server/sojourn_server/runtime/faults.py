"""The refusals that several parts of the runtime share."""

from sojourn_server.core.checks import quoted
from sojourn_server.errors import Code, Fault


def not_found(session_id: str, *, deleted: bool = False) -> Fault:
    if deleted:
        message = f"the session {quoted(session_id)} was deleted, and its id cannot be used again"
        return Fault(Code.NOT_FOUND, "SESSION_DELETED", message)
    return Fault(Code.NOT_FOUND, "SESSION_NOT_FOUND", f"there is no session {quoted(session_id)}")


def already_exists(session_id: str) -> Fault:
    message = f"the id {quoted(session_id)} is taken, by a session that exists or did"
    return Fault(Code.ALREADY_EXISTS, "SESSION_EXISTS", message)


def no_blob(blob_id: str) -> Fault:
    return Fault(Code.NOT_FOUND, "BLOB_NOT_FOUND", f"the session has no blob {quoted(blob_id)}")
