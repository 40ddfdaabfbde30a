"""A provider that is reached over HTTP, and the accounts that its requests run on."""

from collections import OrderedDict

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.models.account import Account
from sojourn_server.models.anthropic import Anthropic
from sojourn_server.models.endpoint import Endpoint
from sojourn_server.models.openai_chat import OpenAIChat
from sojourn_server.models.openai_responses import OpenAIResponses
from sojourn_server.models.output import Output
from sojourn_server.models.prompt import Bill, ModelError

DIALECTS = {dialect.api: dialect for dialect in (OpenAIChat, OpenAIResponses, Anthropic)}
MAX_ACCOUNTS = 10_000


class Remote:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._dialect = DIALECTS[provider.api]
        self._endpoint = Endpoint(provider, self._dialect)
        self._accounts: OrderedDict[str, Account] = OrderedDict()

    async def complete(
        self, prompt: Prompt, model: str, output: Output, bill: Bill, *, has_fallback: bool
    ) -> pb.AssistantMessage:
        account = self._account(prompt)
        return await account.complete(prompt, model, output, bill, has_fallback=has_fallback)

    async def accepts(
        self, prompt: Prompt, model: str, bill: Bill, refusal: ModelError | None
    ) -> bool:
        return await self._account(prompt).accepts_briefly(prompt, model, bill, refusal)

    def render(self, prompt: Prompt, model: str) -> bytes:
        return self._account(prompt).render(prompt, model)

    async def close(self) -> None:
        for account in self._accounts.values():
            account.close()
        await self._endpoint.close()

    def _account(self, prompt: Prompt) -> Account:
        """Where tenants have keys of their own, one's rate limit must not slow another."""
        tenant = prompt.context.tenant if prompt.context and self._endpoint.keys_vary else ""
        if tenant not in self._accounts:
            if len(self._accounts) >= MAX_ACCOUNTS:
                self._accounts.popitem(last=False)
            self._accounts[tenant] = Account(self._provider, self._endpoint, self._dialect, tenant)
        self._accounts.move_to_end(tenant)
        return self._accounts[tenant]
