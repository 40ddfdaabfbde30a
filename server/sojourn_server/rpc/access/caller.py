"""What a token allows, as far as a request and a session's state can tell."""

from dataclasses import dataclass

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core.spec import overrides
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.rpc.access.quotas import Quotas, starts_work
from sojourn_server.rpc.access.reach import Reach
from sojourn_server.rpc.access.scopes import CHAT_OPTIONS, SCOPES
from sojourn_server.runtime.actor import Actor


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller(Actor):
    scopes: frozenset[str]
    quotas: Quotas
    reach: Reach | None = None  # None reaches all of the tenant

    def require(self, what: str, *any_of: str) -> None:
        if self.scopes.isdisjoint(any_of):
            message = f"{what} needs a token with the scope {' or '.join(any_of)}"
            raise Fault(Code.PERMISSION_DENIED, "MISSING_SCOPE", message)

    def check_request(self, request: Message) -> None:
        """Checks the parts of a request that need more than its RPC does."""
        match request:
            case pb.RunTurnRequest():
                self._check_opening(request)
                self._check_options(request.options)
            case pb.Attach() | pb.CreateSessionRequest():
                self._check_opening(request)
            case pb.SubmitRequest():
                self._check_scope(request.command)
            case pb.ForkSessionRequest() if request.metadata:
                self.require("setting metadata", "configure")

    def check_command(self, command: pb.Command) -> None:
        """For a command on a stream, which counts as a request of its own."""
        self.quotas.take_request(self.tenant)
        self._check_scope(command)

    def permit(self, state: State, command: pb.Command | None) -> None:
        if self.reach and state.last_seq:
            self.reach.check_state(state, command)
        if command is None:
            return
        Actor.permit(self, state, command)
        if state.pause and state.pause.checkpoint and command.HasField("resume"):
            self.require("passing a checkpoint", "review", "configure")
        if starts_work(command):
            self.quotas.check_work(self.tenant, running=state.status == pb.SESSION_STATUS_RUNNING)

    def _check_scope(self, command: pb.Command) -> None:
        if kind := command.WhichOneof("kind"):  # the core refuses one of no kind
            self.require(f"the {kind} command", *SCOPES.get(kind, ()))
            self._check_options(command.send.options)

    def _check_opening(
        self, request: pb.Attach | pb.RunTurnRequest | pb.CreateSessionRequest
    ) -> None:
        if "configure" not in self.scopes and (request.metadata or overrides(request.agent)):
            self.require("overriding an agent or setting metadata", "configure")

    def _check_options(self, options: pb.TurnOptions) -> None:
        if "configure" in self.scopes:
            return
        for field, _ in options.ListFields():
            sets_nothing = field.name == "profile" and not options.profile.ByteSize()
            if field.name not in CHAT_OPTIONS and not sets_nothing:
                self.require(f"setting a turn's {field.name}", "configure")
