"""Reads a PostgreSQL URL as libpq does, and writes it as asyncpg needs it.

asyncpg lets the authority beat the query, and sends each option that it does not know to the server
as a setting. No error here repeats a value, because a password may have strayed into any of them.
"""

import configparser
import os
import re
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus, urlencode

from sojourn_server.errors import StartupError

_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?)://"
    # A password may hold a question mark, unless that begins the options.
    r"(?:(?P<user>[^:@/?#]*)(?::(?P<password>(?:[^@/?]|\?(?![\w.]+=))*))?@)?"
    r"(?P<hosts>[^@/?#]*)(?:/(?P<dbname>[^@?#]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]*))(?::([0-9]*))?")
_ESCAPE = "percent-encode any @ / ? # in its password"
_PORT = "5432"
_CONNECT_TIMEOUT = 5
_LONGEST_CONNECT_TIMEOUT = 86_400
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
# None of these protects anything. A node's lease finds dead connections, and its name fences it.
_IGNORED = """
    application_name fallback_application_name client_encoding keepalives keepalives_count
    keepalives_idle keepalives_interval tcp_user_timeout load_balance_hosts sslcompression sslsni
    gssdelegation min_protocol_version max_protocol_version
""".split()  # noqa: SIM905
# To pass over these would drop a protection, unless they have one of the values here.
_UNSUPPORTED = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "replication": ("0", "false", "off", "no"),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}
# asyncpg reads the variables of the other options itself.
_VARIABLES = {
    key: f"PG{key.upper().replace('_', '')}"
    for key in ("sslmode", "requiressl", "channel_binding", *_FILES, *_UNSUPPORTED)
    if key != "replication"
} | {"connect_timeout": "PGCONNECT_TIMEOUT"}
_SWITCHES = {"true": "require", "1": "require", "false": "", "0": ""}
_FREE_TEXT = ("user", "password", "sslpassword", "passfile", "options", *_FILES, *_IGNORED)


class PostgresUrl(NamedTuple):
    dsn: str
    connect_timeout: float
    shown: str
    """The URL without its credentials and options."""
    verifies_for_binding: bool
    """Whether the server's certificate is verified only because channel binding is required."""

    def __repr__(self) -> str:
        return self.shown

    def explain(self, error: Exception) -> str:
        """Returns the advice that goes after the cause of a failure to connect."""
        if not isinstance(error, ssl.SSLCertVerificationError):
            return ""
        advice = ". Name the server's authority with sslrootcert=FILE"
        why = ", since channel_binding=require is met by verifying its certificate"
        return advice + why if self.verifies_for_binding else advice


def read_url(url: str) -> PostgresUrl:
    """Raises StartupError."""
    if not (parts := _URL.fullmatch(url.strip())):
        raise _invalid(_ESCAPE)
    options = _with_one_tls_mode(_options(parts))
    variables = {key: value for key, name in _VARIABLES.items() if (value := os.environ.get(name))}
    service = options.pop("service", "") or os.environ.get("PGSERVICE", "")
    options = _with_one_tls_mode(variables) | _with_one_tls_mode(_service(service)) | options
    for key in _IGNORED:
        options.pop(key, None)
    for key, harmless in _UNSUPPORTED.items():
        if key in options and options.pop(key) not in harmless:
            place = _VARIABLES[key] if key in variables else key
            raise StartupError(f"store: Sojourn cannot do what {place} asks: remove it")
    timeout = _connect_timeout(options.pop("connect_timeout", ""))
    verifies_for_binding = _choose_tls(options)
    place = _place(options)
    shown = f"{parts['scheme']}://{place}/{options.get('dbname', '')}".removesuffix("/")
    return PostgresUrl(f"postgresql://?{urlencode(options)}", timeout, shown, verifies_for_binding)


def _invalid(remedy: str) -> StartupError:
    return StartupError(f"store is not a valid PostgreSQL URL: {remedy}")


def _options(parts: re.Match[str]) -> dict[str, str]:
    options = {key: unquote(parts[key] or "") for key in ("user", "password", "dbname")}
    hosts = [found for host in parts["hosts"].split(",") if (found := _HOST.fullmatch(host))]
    if len(hosts) != parts["hosts"].count(",") + 1:
        raise _invalid(f"write each host as HOST:PORT, and {_ESCAPE}")
    options["host"] = ",".join(unquote(host[1] or host[2]) for host in hosts)
    options["port"] = ",".join(host[3] or "" for host in hosts)
    for pair in filter(None, (parts["query"] or "").split("&")):
        key, equals, value = pair.partition("=")
        if not (equals and re.fullmatch(r"[\w.]+", key)):
            raise _invalid(f"write its options as KEY=VALUE&KEY=VALUE, and {_ESCAPE}")
        if "@" in value and parts["user"] is None and key not in _FREE_TEXT:
            # What was taken for the port or the database is then the start of a password.
            raise _invalid(_ESCAPE)
        if not value and key in ("sslmode", "channel_binding"):
            raise _invalid(f"{key} is empty")
        # A plus is a plus to libpq, but encoders write the spaces of `options` with it.
        options[key] = unquote_plus(value) if key == "options" else unquote(value)
    options["dbname"] = options.pop("database", options["dbname"])
    return {key: value for key, value in options.items() if value}


def _service(name: str) -> dict[str, str]:
    """asyncpg would pass over an unknown service, and over most protections in a known one."""
    if not name:
        return {}
    file = os.environ.get("PGSERVICEFILE") or _at_home(".pg_service.conf")
    services = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        services.read(file, "utf-8-sig")
    except (configparser.Error, UnicodeError):
        raise StartupError(f"store: {file} cannot be read as a file of services") from None
    if not services.has_section(name):
        raise StartupError(f"store: {file} does not have the service that is named")
    return {key: value for key, value in services.items(name) if value}


def _with_one_tls_mode(options: dict[str, str]) -> dict[str, str]:
    """Leaves only sslmode, with the strictest mode that any of the keys asks for."""
    read, modes = dict(options), []
    for key in ("sslmode", "ssl", "requiressl"):
        mode = read.pop(key, "").lower().replace("_", "-")
        if mode := mode if key == "sslmode" else _SWITCHES.get(mode, mode):
            if mode not in _SSL_MODES:
                raise _invalid(f"{key} takes {', '.join(_SSL_MODES)}")
            modes.append(mode)
    return read | {"sslmode": max(modes, key=_SSL_MODES.index)} if modes else read


def _connect_timeout(given: str) -> float:
    if not re.fullmatch(r"(-?[0-9]{1,9})?", given):
        raise _invalid("connect_timeout takes whole seconds")
    seconds = int(given or _CONNECT_TIMEOUT)
    return seconds if seconds > 0 else _LONGEST_CONNECT_TIMEOUT


def _place(options: dict[str, str]) -> str:
    """Gives each host its port, and returns them as an error shows them."""
    if address := options.pop("hostaddr", ""):
        if "host" in options and options.get("sslmode") == "verify-full":
            raise StartupError("store: hostaddr does not go with a verified host: remove it")
        options["host"] = address
    ports = options.pop("port", "").split(",")
    if not all(re.fullmatch(r"[0-9]{0,5}", port) and int(port or 1) < 2**16 for port in ports):
        raise _invalid("a port is a number up to 65535")
    hosts = [f"[{h}]" if h.count(":") > 1 and h[0] != "[" else h for h in _listed(options, "host")]
    if not all(hosts) or (hosts and len(ports) not in (1, len(hosts))):
        raise _invalid("name each host, and give one port or one for each")
    if hosts:
        options["host"] = ",".join(hosts)
    if not any(ports):
        return ",".join(hosts)
    ports = [port or _PORT for port in ports]
    options["port"] = ",".join(ports)
    each = ports * len(hosts) if len(ports) == 1 else ports
    return ",".join(map(":".join, zip(hosts, each, strict=False))) or f":{ports[0]}"


def _listed(options: dict[str, str], key: str) -> list[str]:
    return options[key].split(",") if key in options else []


def _choose_tls(options: dict[str, str]) -> bool:
    """Returns whether channel binding alone made it verify the server."""
    roots = options.get("sslrootcert", "")
    mode = options.get("sslmode", "verify-full" if roots == "system" else "")
    binding = options.pop("channel_binding", "")
    if binding not in ("", "disable", "prefer", "require"):
        raise _invalid("channel_binding takes disable, prefer, require")
    if binding == "require" and mode == "disable":
        raise _invalid("channel_binding=require needs TLS, which sslmode=disable turns off")
    # asyncpg cannot bind a channel. A verified certificate keeps out the same man in the middle.
    if for_binding := binding == "require" and mode != "verify-full":
        mode = "verify-full"
    if roots == "system" and mode != "verify-full":
        raise _invalid("sslrootcert=system needs sslmode=verify-full")
    if mode:
        options["sslmode"] = mode
    has_roots = roots or _at_home(".postgresql/root.crt").exists()
    if roots == "system" or (mode == "verify-full" and not has_roots):
        options["sslrootcert"] = _system_roots()
    elif mode == "verify-ca" and not has_roots:
        # Anyone can get a certificate from a public authority, so only the name could tell.
        raise StartupError("store: sslmode=verify-ca needs the authority, as sslrootcert=FILE")
    for key in _FILES if mode == "require" or mode.startswith("verify") else ():
        if key in options and not os.access(options[key], os.R_OK):
            raise StartupError(f"store: the file that {key} names is missing, or cannot be read")
    return for_binding


def _at_home(name: str) -> Path:
    # Unlike Path's, this expansion does not raise for a user with no home.
    return Path(os.path.expanduser(f"~/{name}"))  # noqa: PTH111


def _system_roots() -> str:
    if not (file := ssl.get_default_verify_paths().cafile):
        raise StartupError(
            "store: this system has no file of root certificates: "
            "name the server's authority with sslrootcert=FILE"
        )
    return file
