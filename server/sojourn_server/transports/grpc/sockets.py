"""What Linux knows of this process: its memory, and the bytes that each connection has brought."""

import contextlib
import socket
import struct
from pathlib import Path
from urllib.parse import unquote

_BYTES_RECEIVED = struct.Struct("=128xQ")  # This is `tcpi_bytes_received` in `struct tcp_info`.
# Without this flag, a default timeout that a tool has set would be applied to the descriptor.
_UNCHANGED = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


def bytes_received(port: int) -> dict[str, int]:
    """For each connection to this port, by the address of its peer."""
    found = {}
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            # The descriptor is only borrowed. Any other kind of file raises here.
            view = socket.SocketType(socket.AF_INET6, _UNCHANGED, 0, int(entry.name))
            try:
                if view.getsockname()[1:2] == (port,):
                    host, peer_port = view.getpeername()[:2]
                    info = view.getsockopt(
                        socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size
                    )
                    name = host.removeprefix("::ffff:").partition("%")[0]
                    found[f"{name}:{peer_port}"] = _BYTES_RECEIVED.unpack(
                        info.ljust(_BYTES_RECEIVED.size, b"\0")
                    )[0]
            finally:
                view.detach()
    return found


def address_of(peer: str) -> str:
    """Turns gRPC's name for a peer, such as "ipv6:%5B::1%5D:5000", into a key of the above."""
    host, _, port = unquote(peer.partition(":")[2]).rpartition(":")
    return f"{host.strip('[]').partition('%')[0]}:{port}"
