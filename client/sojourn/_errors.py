"""What the SDK raises.

SojournError
  InvalidArgumentError   NotFoundError        AlreadyExistsError   FailedPreconditionError
  UnauthenticatedError   PermissionDeniedError   ResourceExhaustedError
  UnavailableError       DeadlineExceededError   TurnFailedError   WorkflowFailedError
  ConfigRefusedError
"""

from typing import Any, cast

import grpc
from google.protobuf import duration_pb2, empty_pb2, unknown_fields

from sojourn import v1 as pb
from sojourn._reply import Reply


class SojournError(Exception):
    """A refusal or a failure. Statuses without a class of their own raise this one."""

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    """The gRPC status."""

    def __init__(self, message: str, reason: str = "", retry_delay: float | None = None) -> None:
        super().__init__(message)
        self.message = message
        """The cause, in words."""
        self.reason = reason
        """A stable name, such as "TURN_NOT_ACTIVE". Empty where gRPC itself reports the error."""
        self.retry_delay = retry_delay
        """The seconds to wait before trying again, if a limit refused the request."""
        self.provider_request_id = ""
        """Where a model's provider failed: its id for the request, which its support asks for."""


class InvalidArgumentError(SojournError, ValueError):
    """The request can never succeed as it is."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(SojournError):
    """There is no such session, agent, turn, wait, loop or blob."""

    code = grpc.StatusCode.NOT_FOUND


class AlreadyExistsError(SojournError):
    """The id is taken."""

    code = grpc.StatusCode.ALREADY_EXISTS


class FailedPreconditionError(SojournError):
    """The session's state does not allow this now."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class UnauthenticatedError(SojournError):
    """The token is missing or unknown."""

    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDeniedError(SojournError):
    """The token lacks a scope, or the config does not allow this."""

    code = grpc.StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(SojournError):
    """A queue is full, a request is too large, or a limit was reached."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class UnavailableError(SojournError):
    """The server cannot be reached, or did not come back in time."""

    code = grpc.StatusCode.UNAVAILABLE


class DeadlineExceededError(SojournError, TimeoutError):
    """The client stopped waiting. Work that the server had accepted goes on."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class TurnFailedError(SojournError):
    """The turn was accepted and then failed. The session takes a `retry`, or further messages."""

    reply: Reply[Any]
    """The turn's text and usage up to the failure."""


class WorkflowFailedError(SojournError):
    """The instance failed, or was cancelled: the reason is then "CANCELLED"."""

    workflow: pb.Workflow
    """The instance as it ended, with each step's attempts and verdicts."""


class ConfigRefusedError(SojournError):
    """A node has refused its config and kept the one that it had, or has not answered."""

    response: pb.ReloadConfigResponse
    """What came of the reload on each node."""


def config_refused(response: pb.ReloadConfigResponse) -> ConfigRefusedError:
    lines = (f"{node.address}: {fault}" for node in response.nodes for fault in node.faults)
    error = ConfigRefusedError("\n".join(lines), "CONFIG_REFUSED")
    error.code, error.response = grpc.StatusCode.FAILED_PRECONDITION, response
    return error


_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CLASSES = {kind.code: kind for kind in SojournError.__subclasses__() if "code" in vars(kind)}


def error_for(code: grpc.StatusCode, message: str, reason: str = "") -> SojournError:
    error = _CLASSES.get(code, SojournError)(message, reason)
    error.code = code
    return error


def invalid(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(message, "INVALID_ARGUMENT")


def code_of(failure: pb.Failure) -> grpc.StatusCode:
    return _CODES.get(failure.code, grpc.StatusCode.UNKNOWN)


def from_failure(failure: pb.Failure) -> SojournError:
    error = error_for(code_of(failure), failure.message, failure.reason)
    error.retry_delay = seconds(failure.retry_delay)
    error.provider_request_id = failure.provider_request_id
    return error


def seconds(delay: duration_pb2.Duration) -> float | None:
    return delay.ToNanoseconds() / 1e9 or None


def from_rpc(failed: grpc.RpcError) -> SojournError:
    call = cast("grpc.Call", failed)
    error = error_for(call.code(), call.details() or call.code().name)
    status = dict(tuple(cast("Any", call.trailing_metadata() or ()))).get(
        "grpc-status-details-bin", b""
    )
    for detail in _field(status, 3):
        kind, body = (b"".join(_field(detail, number)) for number in (1, 2))
        if kind.endswith(b"/google.rpc.ErrorInfo"):
            error.reason = b"".join(_field(body, 1)).decode()
        elif kind.endswith(b"/google.rpc.RetryInfo"):
            error.retry_delay = seconds(duration_pb2.Duration.FromString(b"".join(_field(body, 1))))
    return error


def _field(message: bytes, number: int) -> list[bytes]:
    """Reads a field of a google.rpc message by its number.

    The SDK does not register those messages, because they would clash with an application's own
    copy of them.
    """
    fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
