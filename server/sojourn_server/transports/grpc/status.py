"""Turns a Fault into a gRPC status with a google.rpc.ErrorInfo."""

import asyncio
import logging
from typing import Any, NoReturn

import grpc
from google.rpc.status_pb2 import Status

from sojourn_server.errors import Fault, forget_frames, internal_fault
from sojourn_server.text import shorten
from sojourn_server.transports.details import DETAILS, details_of

Rpc = grpc.aio.ServicerContext[Any, Any]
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
    for detail in details_of(error):
        status.details.add().Pack(detail)
    trailers = ((DETAILS, status.SerializeToString()), ("sojourn-reason", error.reason))
    try:
        await rpc.abort(_CODES[error.code], message, trailers)
    except grpc.aio.AbortError as aborted:
        # The call keeps this error, whose frames keep the call and all that it has received.
        asyncio.get_running_loop().call_soon(forget_frames, aborted)
        raise


def headers_of(rpc: Rpc) -> dict[str, Any]:
    return dict(rpc.invocation_metadata() or ())
