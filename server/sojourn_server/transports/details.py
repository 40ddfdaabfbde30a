"""A Fault's reason and delay, as the standard details of a google.rpc.Status."""

from google.protobuf.message import Message
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from sojourn_server.errors import Code, Fault

DETAILS = "grpc-status-details-bin"


def details_of(fault: Fault) -> list[Message]:
    delay = [RetryInfo(retry_delay=fault.failure.retry_delay)] if fault.retry_delay else []
    return [ErrorInfo(reason=fault.reason, domain="sojourn"), *delay]


def fault_of(details: bytes) -> Fault:
    """Turns the status from another node back into a Fault."""
    status, info, retry = Status.FromString(details), ErrorInfo(), RetryInfo()
    for detail in status.details:
        _ = detail.Unpack(info) or detail.Unpack(retry)
    return Fault(
        Code(status.code), info.reason, status.message, retry.retry_delay.ToMilliseconds() / 1000
    )
