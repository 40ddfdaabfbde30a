"""A provider that is reached over HTTP, and the accounts that its requests run on."""

import hashlib
import secrets
from collections import OrderedDict
from typing import TypeVar

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.core.sent import Sent
from sojourn_server.hooks import Context
from sojourn_server.models.account import Account
from sojourn_server.models.anthropic import Anthropic
from sojourn_server.models.endpoint import Endpoint
from sojourn_server.models.openai_chat import OpenAIChat
from sojourn_server.models.openai_responses import OpenAIResponses
from sojourn_server.models.output import Output
from sojourn_server.models.prompt import ModelError

DIALECTS = {dialect.api: dialect for dialect in (OpenAIChat, OpenAIResponses, Anthropic)}
MAX_ACCOUNTS = 10_000
_T = TypeVar("_T")


class Remote:
    """Each key has an account of its own, so that its rate limit or its end holds back no other."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._dialect = DIALECTS[provider.api]
        self._endpoint = Endpoint(provider, self._dialect)
        self._common = Account(provider, self._endpoint, self._dialect, "")
        # Both tables hold only salted digests, of keys and of callers.
        self._salt = secrets.token_bytes(16)
        self._accounts: OrderedDict[bytes, Account] = OrderedDict()
        self._last_keys: OrderedDict[bytes, bytes] = OrderedDict()

    async def complete(
        self, prompt: Prompt, model: str, output: Output, *, has_fallback: bool
    ) -> pb.AssistantMessage:
        account = await self._account(prompt.context)
        return await account.complete(prompt, model, output, has_fallback=has_fallback)

    async def accepts(
        self, prompt: Prompt, model: str, refusal: ModelError | None, *, brief: bool
    ) -> bool:
        account = await self._account(prompt.context)
        accepts = account.accepts_briefly if brief else account.accepts
        return await accepts(prompt, model, refusal)

    def render(self, prompt: Prompt, model: str) -> bytes:
        return self._last_account(prompt.context).render(prompt, model)

    def first_request(self, prompt: Prompt) -> Sent:
        return self._last_account(prompt.context).first_request(prompt)

    def refused_tools(self, prompt: Prompt, model: str) -> list[str]:
        return self._last_account(prompt.context).refused_tools(prompt, model)

    async def close(self) -> None:
        for account in (self._common, *self._accounts.values()):
            account.close()
        await self._endpoint.close()

    async def _account(self, context: Context | None) -> Account:
        if context is None or not self._endpoint.keys.vary:
            return self._common
        key = await self._endpoint.keys.current(context)
        # With no key to be had, the attempt reports why, on an account that is the caller's alone.
        alone = context.tenant, context.agent, context.owner, sorted(context.metadata.items())
        name = self._digest(key or alone)
        if (account := self._accounts.get(name)) is None:
            account = Account(self._provider, self._endpoint, self._dialect, context.tenant)
            # A new key may be a renewed token. It gets a copy of what is known, since it may also
            # be another key altogether, while other callers still use the old one.
            account.inherit(self._last_account(context))
        _keep(self._accounts, name, account)
        if key:
            _keep(self._last_keys, self._caller(context), name)
        return account

    def _last_account(self, context: Context | None) -> Account:
        if context is None or not self._last_keys:
            return self._common
        return self._accounts.get(self._last_keys.get(self._caller(context), b""), self._common)

    def _caller(self, context: Context) -> bytes:
        return self._digest(self._endpoint.keys.caller(context))

    def _digest(self, value: object) -> bytes:
        return hashlib.blake2b(ascii(value).encode(), key=self._salt, digest_size=16).digest()


def _keep(table: OrderedDict[bytes, _T], name: bytes, value: _T) -> None:
    table[name] = value
    table.move_to_end(name)
    if len(table) > MAX_ACCOUNTS:
        table.popitem(last=False)
