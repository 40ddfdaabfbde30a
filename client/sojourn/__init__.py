"""The Python SDK of Sojourn: LLM agents as durable sessions behind gRPC.

    with sojourn.Client("127.0.0.1:50051") as client:
        print(client.session().call("Hello").text)

The schema's messages are in `sojourn.v1`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sojourn._blocking import Client, Session, Stream, Workflow
    from sojourn._client import AsyncClient
    from sojourn._endpoint import Tls
    from sojourn._errors import (
        AlreadyExistsError,
        ConfigRefusedError,
        DeadlineExceededError,
        FailedPreconditionError,
        InvalidArgumentError,
        NotFoundError,
        PermissionDeniedError,
        ResourceExhaustedError,
        SojournError,
        TurnFailedError,
        UnauthenticatedError,
        UnavailableError,
        WorkflowFailedError,
    )
    from sojourn._listing import ListOptions, SearchOptions, SearchPage, SessionPage
    from sojourn._messages import AgentOptions, TurnOptions
    from sojourn._reply import Chunk, Reply, enum_word
    from sojourn._session import AsyncSession
    from sojourn._session.chat import SLASH_COMMANDS, ChatReply, unescape_slash
    from sojourn._session.loops import ModelPlanner
    from sojourn._tools import Tool
    from sojourn._transcript import Entry, Transcript
    from sojourn._turn import AsyncStream, FollowOptions
    from sojourn._worker import Worker
    from sojourn._workflow import AsyncWorkflow
    from sojourn.adapter import Image
    from sojourn.context import Context
else:
    # Importing sojourn.v1 runs this file, so the SDK and gRPC load only when a name is used.
    _MODULES = (
        *("context", "adapter", "_errors", "_endpoint", "_messages", "_reply", "_tools"),
        *("_transcript", "_turn", "_session.chat", "_session.loops", "_workflow", "_client"),
        *("_listing", "_blocking", "_worker"),
    )

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if value := vars(importlib.import_module(f"sojourn.{module}")).get(name):
                globals()[name] = value
                return value
        raise AttributeError(f"module 'sojourn' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "SLASH_COMMANDS",
    "AgentOptions",
    "AlreadyExistsError",
    "AsyncClient",
    "AsyncSession",
    "AsyncStream",
    "AsyncWorkflow",
    "ChatReply",
    "Chunk",
    "Client",
    "ConfigRefusedError",
    "Context",
    "DeadlineExceededError",
    "Entry",
    "FailedPreconditionError",
    "FollowOptions",
    "Image",
    "InvalidArgumentError",
    "ListOptions",
    "ModelPlanner",
    "NotFoundError",
    "PermissionDeniedError",
    "Reply",
    "ResourceExhaustedError",
    "SearchOptions",
    "SearchPage",
    "Session",
    "SessionPage",
    "SojournError",
    "Stream",
    "Tls",
    "Tool",
    "Transcript",
    "TurnFailedError",
    "TurnOptions",
    "UnauthenticatedError",
    "UnavailableError",
    "Worker",
    "Workflow",
    "WorkflowFailedError",
    "enum_word",
    "unescape_slash",
]
