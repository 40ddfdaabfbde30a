"""The errors that cross layers: a refused request, and a server that cannot start."""

import enum
import math

from sojourn import v1 as pb
from sojourn_server.text import quoted


class Code(enum.IntEnum):
    """The gRPC status codes in use, so that only the transport imports gRPC."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Outage(enum.Enum):
    """How a model's provider or a tenant's quota holds work up, where waiting may help."""

    DOWN = enum.auto()
    BUSY = enum.auto()
    """It limits its rate, and serves other requests meanwhile."""
    NEVER_REACHED = enum.auto()


class Fault(Exception):
    """A failure fit to show a client: a status, a stable reason, and the cause in words."""

    outage: Outage | None = None

    def __init__(self, code: Code, reason: str, message: str, retry_delay: float = 0) -> None:
        super().__init__(message)
        self.retry_delay = retry_delay
        """How many seconds to wait before trying again, where a limit refused it."""
        self.code = code
        self.reason = reason
        self.message = message

    @property
    def failure(self) -> pb.Failure:
        failure = pb.Failure(code=self.code, reason=self.reason, message=self.message)
        if self.retry_delay:
            failure.retry_delay.FromMilliseconds(math.ceil(self.retry_delay * 1000))
        return failure

    @staticmethod
    def of(failure: pb.Failure) -> "Fault":
        delay = failure.retry_delay.ToMilliseconds() / 1000
        return Fault(Code(failure.code), failure.reason, failure.message, delay)


def invalid(field: str, problem: str) -> Fault:
    return Fault(Code.INVALID_ARGUMENT, "INVALID_ARGUMENT", f"{field} {problem}")


class StartupError(Exception):
    """The server cannot start. The message names the cause and needs no traceback."""


class ConfigRefused(StartupError):
    """The config has faults, and nothing of it was taken. `faults` has a line for each."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class StoreInUse(StartupError):
    """Another server holds the store. `address` is where it listens, if it has said."""

    def __init__(self, message: str, address: str) -> None:
        super().__init__(message)
        self.address = address


def forget_frames(error: BaseException) -> None:
    """For an error that has been dealt with. One that is kept holds every frame that it passed."""
    cause: BaseException | None = error
    while cause is not None and cause.__traceback__ is not None:
        cause.__traceback__, cause = None, cause.__context__


def internal_fault() -> Fault:
    return Fault(Code.INTERNAL, "INTERNAL", "the server hit a fault of its own: see its log")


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


def moved() -> Fault:
    return Fault(Code.UNAVAILABLE, "SESSION_MOVING", "the session has moved: try again")


def shutting_down() -> Fault:
    return Fault(Code.UNAVAILABLE, "SHUTTING_DOWN", "the server is shutting down: try again")
