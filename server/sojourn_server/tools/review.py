"""A section's `review` key, where it names a predicate."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from sojourn_server.config.fields import Function
from sojourn_server.config.tools import REVIEW_WORDS
from sojourn_server.hooks import Context
from sojourn_server.text import describe
from sojourn_server.tools.functions import FunctionFailed, UserFunction, secrets_of

PREDICATE_TIMEOUT = 30

log = logging.getLogger(__name__)

Predicate = Callable[[dict[str, Any], Context], Awaitable[bool]]


class Review:
    def __init__(self, setting: Function, folder: str, place: str) -> None:
        self._place = place
        self._function = None if setting in REVIEW_WORDS else UserFunction(setting, folder, place)
        if self._function:
            self._function.taking("the call's arguments as one dict", besides="tool")

    def predicate(self, tool: str) -> Predicate | None:
        """Returns one tool's predicate, or None if the section names none.

        An MCP server's tools share one function, which can take a `tool` parameter to tell them
        apart.
        """
        if (function := self._function) is None:
            return None
        named = {"tool": tool} if "tool" in function.parameters else {}

        async def needs_review(arguments: dict[str, Any], context: Context) -> bool:
            try:
                answer = await function.apply((arguments,), named, context, PREDICATE_TIMEOUT)
                if answer is None:  # A forgotten `return` must not approve a refund.
                    raise FunctionFailed("it returned None, not True or False")
                return bool(answer)
            except Exception as error:
                log.warning(
                    "%s failed, so the call needs a review: %r",
                    self._place,
                    describe(error, secrets_of(context)),
                )
                return True

        return needs_review
