"""The server's own identity in a cloud, from the vendor's library.

These functions block, and import their library, so they run in threads. Each starts afresh, since
a library's own cache would hand back the very token that was just refused.
"""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from datetime import UTC
from typing import Any, NamedTuple

from sojourn_server.models.writing import Body
from sojourn_server.tools.credentials import CredentialsMissing, CredentialsUnavailable


class AwsKeys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None


class Identity:
    def __init__(self, vendor: str) -> None:
        """Raises ValueError if the vendor's library is not installed."""
        module, self._fetch = _LIBRARIES[vendor]
        self._found = False
        packages = module.partition(".")[0], module
        if not all(map(importlib.util.find_spec, packages)):
            raise ValueError(
                f"There is no API key, and signing in without one needs {module}: "
                f'pip install ".[{vendor}]"'
            )

    def sign_in(self) -> object:
        try:
            answer = self._fetch()
        except CredentialsMissing as missing:
            # To these libraries, a metadata service that is down looks like none at all.
            if self._found:
                raise CredentialsUnavailable(*missing.args) from None
            raise
        self._found = True
        return answer


def _google() -> object:
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError, RefreshError
    from google.auth.transport.requests import Request

    advice = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
    credentials: Any
    try:
        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        credentials.refresh(Request())
    except DefaultCredentialsError:
        raise CredentialsMissing(f"Google's library found no credentials: {advice}") from None
    except RefreshError as error:
        if "invalid_grant" in str(error):
            raise CredentialsMissing(f"Google refused the credentials: {advice}") from None
        raise
    return credentials.token, credentials.expiry and credentials.expiry.replace(tzinfo=UTC)


def _azure() -> object:
    from azure.identity import CredentialUnavailableError, DefaultAzureCredential

    # The chain's links are asked in turn, because the chain has one error for absent and for down.
    with DefaultAzureCredential() as chain:
        link: Any
        for link in chain.credentials:
            try:
                token = link.get_token_info("https://ai.azure.com/.default")
            except CredentialUnavailableError:
                continue
            return token.token, token.expires_on
    raise CredentialsMissing(
        "Azure's library found no credentials: set AZURE_OPENAI_API_KEY, or run `az login`"
    )


def _aws() -> object:
    import botocore.session
    from botocore.exceptions import PartialCredentialsError, ProfileNotFound

    # Its debug lines quote session tokens and the answers of token services.
    logging.getLogger("botocore").setLevel(logging.WARNING)
    try:
        found = botocore.session.Session().get_credentials()
    except (PartialCredentialsError, ProfileNotFound) as error:
        raise CredentialsMissing(str(error)) from None
    if found is None:
        raise CredentialsMissing(
            "AWS's library found no credentials: set AWS_BEARER_TOKEN_BEDROCK, or use a role"
        )
    # No expiry is public. A role's keys last longer than the time for which they are then kept.
    keys = found.get_frozen_credentials()
    return AwsKeys(keys.access_key, keys.secret_key, keys.token)


def aws_signature(keys: AwsKeys, region: str, url: str, body: Body) -> Mapping[str, str]:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest("POST", url, data=bytes(body))
    SigV4Auth(Credentials(*keys), "bedrock-mantle", region).add_auth(request)
    return dict(request.headers)


_LIBRARIES: dict[str, tuple[str, Callable[[], object]]] = {
    "vertex": ("google.auth", _google),
    "azure": ("azure.identity", _azure),
    "bedrock": ("botocore", _aws),
}
