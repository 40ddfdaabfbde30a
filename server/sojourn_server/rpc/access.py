"""Who is calling, and what they may do."""

import contextlib
import hashlib
import os
import typing
from collections.abc import AsyncIterator
from dataclasses import dataclass

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.config.settings import Scope
from sojourn_server.core.spec import overrides
from sojourn_server.errors import Code, Fault, StartupError
from sojourn_server.rpc.status import Context
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.observers import Actor

# Any one of the scopes will do. An RPC or a command that is not listed is refused.
RPC_SCOPES: dict[str, tuple[Scope, ...]] = {
    **dict.fromkeys(("Converse", "Submit"), ("chat", "review", "configure")),
    **dict.fromkeys(("RunTurn", "CreateSession", "ForkSession"), ("chat",)),
    **dict.fromkeys(
        (
            *("WatchSession", "GetSession", "ListTurns", "ListEvents", "ReadBlob"),
            *("ListTools", "SearchSession", "ListAnchors", "ListLoops", "GetWorkflow"),
        ),
        ("chat", "review", "admin"),
    ),
    "WatchSessions": ("review", "admin"),
    "GetHeldReply": ("review",),
    **dict.fromkeys(("PreviewRequest", "StartWorkflow"), ("configure",)),
    **dict.fromkeys(
        (
            *("ListSessions", "DeleteSession", "ExportSession", "ImportSession"),
            *("ListMemories", "DeleteMemories", "DeliverDue"),
        ),
        ("admin",),
    ),
}
COMMAND_SCOPES: dict[str | None, Scope] = {
    **dict.fromkeys(
        (
            *("send", "steer", "cancel", "reset", "compact", "anchor", "pause", "resume"),
            *("claim_tool", "tool_result", "signal", "steer_participant", None),
        ),
        "chat",
    ),
    **dict.fromkeys(("review", "retry_tool"), "review"),
    **dict.fromkeys(
        (
            *("update_agent", "set_client_tools", "start_loop", "replace_participant"),
            *("pause_loop", "resume_loop", "stop_loop", "run_loop", "retry_loop"),
        ),
        "configure",
    ),
}


@dataclass(frozen=True, slots=True)
class Caller(Actor):
    scopes: frozenset[str] = frozenset()

    def require(self, what: str, *any_of: str) -> None:
        if self.scopes.isdisjoint(any_of):
            message = f"{what} needs a token with the scope {' or '.join(any_of)}"
            raise Fault(Code.PERMISSION_DENIED, "MISSING_SCOPE", message)

    def check_opening(
        self, request: pb.Attach | pb.RunTurnRequest | pb.CreateSessionRequest
    ) -> None:
        if request.HasField("agent") or not request.session_id:
            self.require("creating a session", "chat", "configure")
        if "configure" not in self.scopes and (request.metadata or overrides(request.agent)):
            self.require("overriding an agent or setting metadata", "configure")

    def check_options(self, options: pb.TurnOptions) -> None:
        """Narrowing a turn is for anyone. Changing what the agent is, or trusts, is not."""
        if "configure" not in self.scopes and (
            options.profile.ByteSize() or options.extra_instructions or options.context_json
        ):
            self.require("setting a turn's profile, instructions or context", "configure")

    def check_command(self, command: pb.Command) -> None:
        kind = command.WhichOneof("kind")
        self.require(f"the {kind} command", COMMAND_SCOPES.get(kind, ""))
        self.check_options(command.send.options)


class Gate:
    def __init__(self, host: Host) -> None:
        config = host.services.config
        self._anyone = (
            None
            if config.tokens
            else Caller("default", "", scopes=frozenset(typing.get_args(Scope)))
        )
        # By digest, so that the time a look-up takes says nothing of a token.
        self._callers: dict[bytes, Caller] = {}
        for name, token in config.tokens.items():
            if not (secret := os.environ.get(token.token_env, "").strip()):
                raise StartupError(f"tokens.{name}: the variable {token.token_env} is not set")
            caller = Caller(token.tenant, name, scopes=frozenset(token.scopes))
            if (first := self._callers.setdefault(_digest(secret), caller)) is not caller:
                raise StartupError(f"tokens.{name} and tokens.{first.name} have the same value")

    @contextlib.asynccontextmanager
    async def admit(
        self, method: MethodDescriptor, context: Context, *, forwarded: bool
    ) -> AsyncIterator[Caller]:
        """Lasts as long as the call. `forwarded` says that another node has admitted it too."""
        if (caller := self._anyone) is None:
            header = dict(context.invocation_metadata() or ()).get("authorization", "")
            scheme, _, secret = str(header).partition(" ")
            caller = (
                self._callers.get(_digest(secret.strip())) if scheme.lower() == "bearer" else None
            )
            if caller is None:
                message = 'send a valid token as "authorization: Bearer TOKEN"'
                raise Fault(Code.UNAUTHENTICATED, "UNAUTHENTICATED", message)
        caller.require(method.name, *RPC_SCOPES[method.name])
        yield caller

    async def check(self, caller: Caller, request: Message) -> None:
        """Checks a call's request, or the first of a stream."""
        match request:
            case pb.ConverseRequest() if request.HasField("attach"):
                caller.check_opening(request.attach)
            case pb.CreateSessionRequest():
                caller.check_opening(request)
            case pb.RunTurnRequest():
                caller.check_opening(request)
                caller.check_options(request.options)
            case pb.SubmitRequest():
                caller.check_command(request.command)
            case pb.ForkSessionRequest() if request.metadata:
                caller.require("setting metadata", "configure")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
