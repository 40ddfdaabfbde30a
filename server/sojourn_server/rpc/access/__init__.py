"""Who is calling, what they may do, and how much of it."""

from sojourn_server.rpc.access.caller import Caller
from sojourn_server.rpc.access.gate import Gate
from sojourn_server.rpc.access.reflection import add_reflection

__all__ = ["Caller", "Gate", "add_reflection"]
