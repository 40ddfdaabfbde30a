"""The [tls] section."""

from sojourn_server.config.fields import Section


class Tls(Section, frozen=True):
    """Paths of PEM files."""

    certificate: str
    key: str
    # With this, clients must show a certificate that it has signed.
    client_ca: str = ""
    # What other nodes' certificates are checked against. By default `client_ca`, or else
    # `certificate` itself, which suits nodes that share one.
    node_ca: str = ""
