"""A config with all that it names, loaded. A reload makes a new one, and changes none."""

import asyncio
from collections.abc import Callable
from typing import Self

from sojourn_server import background
from sojourn_server.config import Config, faults
from sojourn_server.core.policy import Policy
from sojourn_server.effects.code import UserCode
from sojourn_server.models import Models


class Generation:
    """`with` keeps its connections open for a block, even if it is replaced meanwhile."""

    def __init__(
        self, config: Config, changed: Callable[[str], None], earlier: "Generation | None" = None
    ) -> None:
        """It opens nothing yet. It shares with `earlier` the parts whose settings are the same."""
        self.config = config
        self.number: int = earlier.number + 1 if earlier else 1
        self.many_tenants = config.has_many_tenants
        models, code = (earlier.models, earlier.code) if earlier else (None, None)
        self.models: Models = Models(config.providers, config.prices, models)
        self.code: UserCode = UserCode(config, changed, self.models.windows.known, code)
        self._users = 0
        self._unused: asyncio.Event | None = None

    def load_models(self) -> None:
        """Loads its agents' providers and prices, so that no turn waits for that."""
        wanted = {name for agent in self.config.agents.values() for name in agent.allowed_providers}
        for name in sorted(wanted & self.config.providers.keys()):
            with faults.apart():
                self.models.warm([name])
        self.models.prices.load(self.config)

    async def open(self) -> None:
        await self.models.start(self.config.agents)
        await self.code.toolbox.start()

    async def close(self) -> None:
        """Closes the parts that no other generation has."""
        try:
            await self.code.toolbox.close()
        finally:
            await self.models.close()

    def __enter__(self) -> Self:
        self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if self._unused and not self._users:
            self._unused.set()

    def keep_for(self, task: asyncio.Task[None]) -> None:
        # A block inside the task would begin too late, since the task has yet to run.
        self.__enter__()
        task.add_done_callback(self.__exit__)

    async def unused(self) -> None:
        self._unused = asyncio.Event()
        while self._users:
            self._unused.clear()
            await self._unused.wait()


class Generations:
    """The generation that new work gets, and the earlier ones that work still uses."""

    def __init__(self, first: Generation) -> None:
        self.current = first
        self._retired: dict[Generation, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Future[None]] = set()

    def config(self) -> Config:
        return self.current.config

    def policy(self) -> Policy:
        return self.current.code.policy()

    def advance(self, generation: Generation) -> None:
        earlier, self.current = self.current, generation
        self.retire(earlier)

    def retire(self, generation: Generation) -> None:
        async def close_once_unused() -> None:
            await generation.unused()
            del self._retired[generation]
            self._close(generation)

        self._retired[generation] = asyncio.create_task(close_once_unused())

    def _close(self, generation: Generation) -> None:
        self._closing.add(closing := background.finished(generation.close()))
        closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        """Closes them all, without waiting for work that has outlasted the server's grace."""
        while self._retired:
            generation, waiting = self._retired.popitem()
            waiting.cancel()
            self._close(generation)
        self._close(self.current)
        await asyncio.gather(*self._closing)
