"""Turns a Fault into a gRPC status with a google.rpc.ErrorInfo."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from sojourn import v1 as pb
from sojourn_server.errors import Code, Fault, forget_frames, internal_fault
from sojourn_server.text import shorten
from sojourn_server.transports.grpc.wire import MAX_FIELDS, MAX_HISTORY_FIELDS, has_too_many_fields

Rpc = grpc.aio.ServicerContext[Any, Any]
DETAILS = "grpc-status-details-bin"
_CODES = {code.value[0]: code for code in grpc.StatusCode}
log = logging.getLogger(__name__)


def refusal_of(rpc: Rpc, error: Exception) -> Fault:
    """What to tell the client. It frees the error's frames, which hold a request and a session."""
    if not isinstance(error, Fault):
        if isinstance(error, grpc.aio.InternalError):
            # The client has hung up during a write. gRPC would log a traceback for anything else.
            raise asyncio.CancelledError from None
        if isinstance(error, grpc.aio.BaseError) or rpc.done():
            # The call is over already, so there is nobody to tell.
            raise error
        log.error("a call failed", exc_info=error)
        return internal_fault()
    forget_frames(error)
    return error


async def abort(rpc: Rpc, error: Fault) -> NoReturn:
    # The message is shortened because clients may refuse trailers over 8 KiB.
    message = shorten(error.message, 500)
    status = Status(code=error.code, message=message)
    status.details.add().Pack(ErrorInfo(reason=error.reason, domain="sojourn"))
    if error.retry_delay:
        status.details.add().Pack(RetryInfo(retry_delay=error.failure.retry_delay))
    trailers = ((DETAILS, status.SerializeToString()), ("sojourn-reason", error.reason))
    try:
        await rpc.abort(_CODES[error.code], message, trailers)
    except grpc.aio.AbortError as aborted:
        # The call keeps this error, whose frames keep the call and all that it has received.
        asyncio.get_running_loop().call_soon(forget_frames, aborted)
        raise


def fault_of(details: bytes) -> Fault:
    """Turns the status from another node back into a Fault."""
    status, info, retry = Status.FromString(details), ErrorInfo(), RetryInfo()
    for detail in status.details:
        _ = detail.Unpack(info) or detail.Unpack(retry)
    return Fault(
        Code(status.code), info.reason, status.message, retry.retry_delay.ToMilliseconds() / 1000
    )


def decoder(kind: type[Message]) -> Callable[[bytes], Message | Fault]:
    """gRPC would answer UNKNOWN to an exception here, so a fault stands in for the request."""

    def decode(data: bytes) -> Message | Fault:
        # What nodes deliver to each other is bounded by the state that it reports.
        if kind is not pb.DeliverRequest and has_too_many_fields(data, kind.DESCRIPTOR):
            message = f"the request has more than {MAX_FIELDS} fields, labels and list entries"
            if kind is pb.CreateSessionRequest:
                message += f", or its history more than {MAX_HISTORY_FIELDS}"
            return Fault(Code.INVALID_ARGUMENT, "INVALID_ARGUMENT", message)
        try:
            return kind.FromString(data)
        except DecodeError:
            message = "the request is not valid protobuf: is all of its text UTF-8?"
            return Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", message)

    return decode


def headers_of(rpc: Rpc) -> dict[str, Any]:
    return dict(rpc.invocation_metadata() or ())
