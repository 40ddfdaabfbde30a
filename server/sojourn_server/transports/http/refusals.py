"""Turns a Fault into an HTTP response, in the form that the Connect protocol gives errors."""

import base64
import logging
import math
from typing import Any

import msgspec
from aiohttp import web
from google.protobuf.json_format import MessageToDict

from sojourn_server.errors import Code, Fault, forget_frames, internal_fault
from sojourn_server.text import quoted, shorten, valid
from sojourn_server.transports.details import details_of

_STATUSES = {
    Code.CANCELLED: 499,
    Code.INVALID_ARGUMENT: 400,
    Code.DEADLINE_EXCEEDED: 504,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.PERMISSION_DENIED: 403,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.FAILED_PRECONDITION: 400,
    Code.ABORTED: 409,
    Code.OUT_OF_RANGE: 400,
    Code.UNIMPLEMENTED: 501,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
    Code.DATA_LOSS: 500,
    Code.UNAUTHENTICATED: 401,
}
_MAX_MESSAGE_CHARS = 500
log = logging.getLogger(__name__)


class Misfit(Fault):
    """The request does not follow its protocol, and HTTP has a status of its own to say how."""

    def __init__(self, status: int, message: str, **headers: str) -> None:
        code = Code.UNIMPLEMENTED if status == 404 else Code.INVALID_ARGUMENT
        super().__init__(code, "UNIMPLEMENTED" if status == 404 else "BAD_REQUEST", message)
        self.status, self.headers = status, headers


def no_such_path(request: web.BaseRequest, hint: str = "") -> Fault:
    return Misfit(404, f"there is nothing at {quoted(request.path)}{hint}")


def fault_of(request: web.BaseRequest, error: Exception) -> Fault:
    """What to tell the client. It frees the error's frames, which hold a request and a session."""
    has_gone = not request.transport or request.transport.is_closing()
    if isinstance(error, Fault) or (isinstance(error, ConnectionError) and has_gone):
        forget_frames(error)
    else:
        log.error("a call failed", exc_info=error)
    return error if isinstance(error, Fault) else internal_fault()


def as_json(fault: Fault) -> dict[str, Any]:
    details = [
        {
            "type": detail.DESCRIPTOR.full_name,
            "value": base64.b64encode(detail.SerializeToString()).decode().rstrip("="),
            "debug": MessageToDict(detail),
        }
        for detail in details_of(fault)
    ]
    code = "canceled" if fault.code == Code.CANCELLED else fault.code.name.lower()
    message = shorten(valid(fault.message), _MAX_MESSAGE_CHARS)
    return {"code": code, "message": message, "details": details}


def response(fault: Fault, headers: dict[str, str]) -> web.Response:
    headers["Sojourn-Reason"], status = fault.reason, _STATUSES[fault.code]
    if fault.retry_delay:
        headers["Retry-After"] = str(math.ceil(fault.retry_delay))
    if fault.code == Code.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    if isinstance(fault, Misfit):
        status, headers = fault.status, headers | fault.headers
    headers["Content-Type"] = "application/json"
    return web.Response(status=status, headers=headers, body=msgspec.json.encode(as_json(fault)))
