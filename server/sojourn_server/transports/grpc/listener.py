"""The gRPC server: its socket, its options and its services."""

import socket
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health as health_service

from sojourn_server.access.gate import Gate
from sojourn_server.api.service import SERVICE
from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.transports.grpc.reflection import reflection_services
from sojourn_server.transports.routes import LAST_WRITES
from sojourn_server.transports.wire import MAX_REQUEST_BYTES

_OPTIONS = {
    # Otherwise a second server would silently share the port.
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # gRPC takes this much of a request that nobody has asked for. Probing would make it megabytes.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 16 * 1024,
    # Compression would turn that window into a whole request, at the cost of the loop's time.
    "grpc.compression_enabled_algorithms_bitset": 1,
    "grpc.absolute_max_metadata_size": 16 * 1024,
    # Streams are silent for hours: let clients ping, and ping them to find the dead ones.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 60_000,
    # gRPC cancels calls at random once 1,000 await a handler, which a reconnecting crowd reaches.
    "grpc.server.max_pending_requests": 20_000,
    "grpc.server.max_pending_requests_hard_limit": 30_000,
    # It also cancels one that has waited for 30 s, which a crowd reaches on a saturated core.
    "grpc.server_max_unrequested_time_in_server": 600,
}


class Listener:
    def __init__(
        self,
        config: Config,
        services: Sequence[grpc.GenericRpcHandler],
        gate: Gate,
        intake: Intake,
        credentials: grpc.ServerCredentials | None,
    ) -> None:
        """`check_addresses` comes first, since it alone can say why an address will not do."""
        self._server = server = grpc.aio.server(options=list(_OPTIONS.items()))
        names = SERVICE.full_name, health_service.SERVICE_NAME
        server.add_generic_rpc_handlers([*services, *reflection_services(gate, intake, names)])
        try:
            if credentials:
                port = server.add_secure_port(config.listen, credentials)
            else:
                port = server.add_insecure_port(config.listen)
        except RuntimeError:
            raise StartupError(f"cannot listen on {config.listen}") from None
        self.port = port
        name = config.listen.rpartition(":")[0]
        self.address = f"{name}:{port}"
        reachable = socket.gethostname() if name in ("0.0.0.0", "[::]") else name
        self.advertised = config.advertise or f"{reachable}:{port}"

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(LAST_WRITES)
