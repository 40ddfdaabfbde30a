"""What proves a request's right to a provider: a variable, a function or a cloud identity."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sojourn_server.config import vendors
from sojourn_server.config.providers import HEADER_VALUE, Provider
from sojourn_server.errors import Code, StartupError
from sojourn_server.hooks import Context
from sojourn_server.models.clouds import AwsKeys, Identity, aws_signature
from sojourn_server.models.failures import misconfigured
from sojourn_server.models.prompt import ModelError, Transient
from sojourn_server.models.writing import Body
from sojourn_server.tools.credentials import (
    Credentials,
    CredentialsMissing,
    CredentialsUnavailable,
    Lease,
)


@dataclass(frozen=True, slots=True)
class Proof:
    headers: Mapping[str, str] = field(repr=False)
    secrets: Sequence[str] = field(default=(), repr=False)
    lease: Lease[Any] | None = None


class Keys:
    def __init__(self, provider: Provider, key_header: str) -> None:
        self._variable = provider.api_key_env
        self._header = provider.api_key_header.lower() or key_header
        self._fixed: Proof | None = None
        self._renewed: Credentials[Any] | None = None
        self._aws_region = ""
        try:
            if provider.api_key is not None:
                self._renewed = Credentials(provider.api_key, provider.folder, "api_key", _usable)
            elif provider.in_cloud and not self.from_environment():
                self._header = "authorization"
                self._aws_region = vendors.region(provider) if provider.vendor == "bedrock" else ""
                self._renewed = Credentials(Identity(provider.vendor).sign_in, "", "", lambda x: x)
        except (StartupError, ValueError) as error:
            raise misconfigured(str(error)) from None

    @property
    def vary(self) -> bool:
        """Whether one caller's key may differ from another's."""
        return self._renewed is not None and self._renewed.takes_context

    def caller(self, context: Context) -> object:
        """It is the same for callers who have had the same keys."""
        return self._renewed and self._renewed.caller(context)

    async def close(self) -> None:
        if self._renewed:
            await self._renewed.close()

    async def current(self, context: Context) -> str:
        """The key that the function gives this caller. It is empty where `prove` would fail."""
        with contextlib.suppress(CredentialsMissing, CredentialsUnavailable):
            if self._renewed:
                return str((await self._renewed.get(context)).value)
        return ""

    def from_environment(self) -> str:
        return os.environ.get(self._variable, "").strip()

    async def prove(self, context: Context | None, url: object, body: Body) -> Proof:
        if self._renewed is None:
            self._fixed = self._fixed or self._read_variable()
            return self._fixed
        try:
            lease = await self._renewed.get(context)
        except CredentialsMissing as missing:
            raise _no_key(str(missing)) from None
        except CredentialsUnavailable as failure:
            problem = f"The credentials cannot be had at the moment: {failure}."
            raise Transient(Code.UNAVAILABLE, "CREDENTIALS_UNAVAILABLE", problem) from None
        if isinstance(keys := lease.value, AwsKeys):
            # A signature hashes the whole body, which can be tens of megabytes.
            signed = await asyncio.to_thread(aws_signature, keys, self._aws_region, str(url), body)
            return Proof(signed, [*filter(None, keys)], lease)
        return self._bearing(lease.value, lease)

    def discard(self, proof: Proof, status: int) -> bool:
        """Drops credentials that this status refuses, and says whether to ask for new ones."""
        # AWS answers an expired signature with 403.
        refused = status == 401 or (status == 403 and bool(self._aws_region))
        if not (refused and self._renewed and proof.lease):
            return False
        self._renewed.drop(proof.lease)
        return True

    def _read_variable(self) -> Proof:
        if not self._variable:
            return Proof({})
        try:
            return self._bearing(_usable(self.from_environment()))
        except ValueError:
            raise _no_key(f"set {self._variable} where the server runs") from None

    def _bearing(self, key: str, lease: Lease[Any] | None = None) -> Proof:
        value = f"Bearer {key}" if self._header == "authorization" else key
        return Proof({self._header: value}, [key], lease)


def _usable(key: object) -> str:
    if not isinstance(key, str) or not key.strip() or not HEADER_VALUE.fullmatch(key.strip()):
        raise ValueError("a key that is not one line of ASCII")
    return key.strip()


def _no_key(why: str) -> ModelError:
    problem = f"There is no usable API key: {why}."
    return ModelError(Code.FAILED_PRECONDITION, "MISSING_API_KEY", problem)
