"""Turns a Fault into a gRPC status with a google.rpc.ErrorInfo."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from sojourn_server.errors import Code, Fault, internal_fault
from sojourn_server.text import shorten

RpcContext = grpc.aio.ServicerContext[Any, Any]
DETAILS = "grpc-status-details-bin"
_CODES = {code.value[0]: code for code in grpc.StatusCode}
log = logging.getLogger(__name__)


async def abort(context: RpcContext, error: Exception) -> NoReturn:
    if not isinstance(error, Fault):
        if isinstance(error, grpc.aio.BaseError) or context.done():
            raise error  # the call is over already
        log.error("a call failed", exc_info=error)
        error = internal_fault()
    message = shorten(error.message, 500)  # trailers over 8 KiB may be refused
    status = Status(code=error.code, message=message)
    status.details.add().Pack(ErrorInfo(reason=error.reason, domain="sojourn"))
    if error.retry_delay:
        status.details.add().Pack(RetryInfo(retry_delay=error.failure.retry_delay))
    trailers = ((DETAILS, status.SerializeToString()), ("sojourn-reason", error.reason))
    await context.abort(_CODES[error.code], message, trailers)


def fault_of(details: bytes) -> Fault:
    """The reverse, for a status from another node."""
    status, info, retry = Status.FromString(details), ErrorInfo(), RetryInfo()
    for detail in status.details:
        _ = detail.Unpack(info) or detail.Unpack(retry)
    return Fault(
        Code(status.code), info.reason, status.message, retry.retry_delay.ToMilliseconds() / 1000
    )


def decoder(kind: type[Message]) -> Callable[[bytes], Message | Fault]:
    """gRPC would answer UNKNOWN to an exception here, so a fault stands in for the request."""

    def decode(data: bytes) -> Message | Fault:
        try:
            return kind.FromString(data)
        except DecodeError:
            message = "the request is not valid protobuf: is all of its text UTF-8?"
            return Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", message)

    return decode


async def read(context: RpcContext) -> Any:
    """The next request of a stream, or None at its end."""
    if isinstance(request := await context.read(), Fault):
        raise request
    return None if request is grpc.aio.EOF else request
