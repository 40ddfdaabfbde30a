"""The token and the TLS settings with which a command reaches a server."""

import dataclasses
from collections.abc import Callable
from typing import Any

import click

import sojourn
from sojourn_server.cli.options import F, together
from sojourn_server.cli.words import with_request_id

_PEM = click.Path(exists=True, dir_okay=False)

security_options = together(
    click.option("--token", envvar="SOJOURN_TOKEN", show_envvar=True, help="A bearer token."),
    click.option("--tls", is_flag=True, help="Connect with TLS."),
    click.option("--tls-ca", type=_PEM, help="The authorities to trust. Implies --tls."),
    click.option("--tls-certificate", type=_PEM, help="A client certificate. Implies --tls."),
    click.option("--tls-key", type=_PEM, help="Its private key."),
    click.option(
        "--allow-cleartext-token", is_flag=True, help="Send a token beyond loopback without TLS."
    ),
)


def server_option(help: str, *, required: bool = False) -> Callable[[F], F]:
    return click.option(
        "--server",
        metavar="HOST:PORT",
        envvar="SOJOURN_SERVER",
        show_envvar=True,
        required=required,
        help=help,
    )


@dataclasses.dataclass
class Security:
    """The values of `security_options`."""

    token: str | None
    tls: bool
    tls_ca: str | None
    tls_certificate: str | None
    tls_key: str | None
    allow_cleartext_token: bool

    def keywords(self) -> dict[str, Any]:
        """Returns them as the SDK's clients and its worker take them."""
        files = self.tls_ca, self.tls_certificate, self.tls_key
        return {
            "token": self.token,
            "tls": sojourn.Tls(*files) if any(files) else self.tls,
            "allow_cleartext_token": self.allow_cleartext_token,
        }

    def explain(self, error: sojourn.SojournError) -> str:
        """The server speaks of a header, where a command has an option."""
        if not isinstance(error, sojourn.UnauthenticatedError):
            return with_request_id(error.message, error.provider_request_id)
        advice = "give a valid token with --token or SOJOURN_TOKEN"
        if not self.token:
            return f"the server needs a token: {advice}"
        cause = "the server does not know it" if "Bearer" in error.message else error.message
        return f"the token was refused ({cause}): {advice}"
