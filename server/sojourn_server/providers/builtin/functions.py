"""Plain functions as providers. Their settings are their keyword arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from sojourn_server.config import Config
from sojourn_server.hooks import Answer, Assignment
from sojourn_server.providers.base import CheckProvider, EvidenceProvider, Required
from sojourn_server.providers.builtin.configured import Configured
from sojourn_server.tools.threads import Threads


class _Function(Configured):
    """Calls a plain function. Unlike UserFunction, it waits for a cancelled call to end."""

    def __init__(self, config: Config, name: str, function: Callable[..., Any]) -> None:
        self._function = function
        self._threads = None if inspect.iscoroutinefunction(function) else Threads(name)
        try:
            inspect.signature(function).bind_partial(None)
        except TypeError:
            raise TypeError("the function must take the answer, or the assignment") from None
        super().__init__(config, name)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        inspect.signature(self._function).bind(None, **settings)

    async def _ask(self, subject: Answer | Assignment, settings: Mapping[str, Any]) -> Any:
        call = functools.partial(self._function, subject, **settings)
        result = await self._threads.run(call) if self._threads else call()
        return await result if inspect.isawaitable(result) else result


class CheckFunction(_Function, CheckProvider):
    async def check(self, pin: Any, answer: Answer, required: Mapping[str, Required]) -> Any:
        return await self._ask(answer, pin)


class EvidenceFunction(_Function, EvidenceProvider):
    async def acquire(self, pin: Any, assignment: Assignment) -> Any:
        return await self._ask(assignment, pin)
