"""The two calls that follow a session: Converse and WatchSession."""

import asyncio
import contextlib

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.errors import Code, Fault
from sojourn_server.rpc.access import Caller
from sojourn_server.rpc.status import RpcContext, read
from sojourn_server.runtime import requests
from sojourn_server.runtime.feed import Feed
from sojourn_server.runtime.host import Host

# Beyond this many commands without an ack, the client's next is left unread.
_UNANSWERED = 256
_UNANSWERED_BYTES = 32 * 1024 * 1024


async def converse(
    host: Host, caller: Caller, first: pb.ConverseRequest, context: RpcContext
) -> None:
    if not first.HasField("attach"):
        message = "the first request of a stream must be an attach"
        raise Fault(Code.FAILED_PRECONDITION, "NOT_ATTACHED", message)
    feed = requests.attach(host, caller, first.attach)
    with contextlib.ExitStack() as stack:
        stack.callback(feed.release)
        if host.store.leases.shared:  # if another node holds it, the commands must stay unread
            await feed.attached()
        stack.callback(asyncio.create_task(_read_commands(feed, caller, context)).cancel)
        await _write_updates(feed, context)


async def watch(
    host: Host, caller: Caller, request: pb.WatchSessionRequest, context: RpcContext
) -> None:
    checks.check_name("session_id", request.session_id)
    after_seq = request.after_seq if request.HasField("after_seq") else None
    attach = pb.Attach(session_id=request.session_id, after_seq=after_seq)
    feed = requests.attach(host, caller, attach)
    try:
        # On the wire, a ConverseResponse is a WatchSessionResponse.
        await _write_updates(feed, context)
    finally:
        feed.release()


async def _write_updates(feed: Feed, context: RpcContext) -> None:
    while responses := await feed.next():
        for response in responses:
            await context.write(response)


async def _read_commands(feed: Feed, caller: Caller, context: RpcContext) -> None:
    size = 0
    try:
        while request := await read(context):
            command, refusal = request.command, None
            try:
                if request.HasField("attach"):
                    message = "a stream attaches once: open another for another session"
                    raise Fault(Code.FAILED_PRECONDITION, "ALREADY_ATTACHED", message)
                caller.check_command(command)
            except Fault as fault:
                refusal = fault
            size = (size if feed.unanswered else 0) + command.ByteSize()
            feed.unanswered += 1
            await requests.post_command(feed, caller, command, refusal)
            while feed.unanswered >= (_UNANSWERED if size < _UNANSWERED_BYTES else 1):
                await feed.acks_taken()
    except Fault as fault:
        feed.close(fault)
    else:
        feed.half_close()
