"""How a PostgreSQL URL is read. Nothing here connects."""

import os
from urllib.parse import parse_qsl, urlsplit

import pytest

from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.store.postgres_url import read_url


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


def options_of(url):
    return dict(parse_qsl(urlsplit(read_url(f"postgresql://{url}").dsn).query))


@pytest.mark.parametrize(
    ("url", "read"),
    [
        ("", ""),
        ("ann:a+b%40#?@db:6432/my%20db", "user=ann;password=a+b@#?;host=db;port=6432;dbname=my db"),
        ("db:1/a?port=2&dbname=b&password=x+y&", "host=db;port=2;dbname=b;password=x+y"),
        ("db:1?user=ann@azure", "host=db;port=1;user=ann@azure"),
        ("[::1]:1,[::2],db:3/a", "host=[::1],[::2],db;port=1,5432,3;dbname=a"),
        (":5433/a?host=/run/pg", "host=/run/pg;port=5433;dbname=a"),
        ("%2Frun%2Fpg", "host=/run/pg"),
        ("db?hostaddr=::1&ssl=true&application_name=x&sslcert=", "host=[::1];sslmode=require"),
        ("?options=-c+search_path%3Da", "options=-c search_path=a"),
    ],
)
def test_a_url_means_what_it_does_to_libpq(url, read):
    assert options_of(url) == dict(pair.split("=", 1) for pair in read.split(";") if pair)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("connect_timeout=hunter2", "connect_timeout takes whole seconds"),
        ("port=hunter2", "a port is a number"),
        ("host=a,b,c&port=1,2", "one port or one for each"),
        ("hunter2", "KEY=VALUE"),
        ("sslmode=verify-ca", "needs the authority"),
        ("sslmode=require&sslrootcert=system", "needs sslmode=verify-full"),
        ("sslmode=verify-full&sslrootcert=hunter2", "sslrootcert names is missing"),
        ("sslmode=disable&channel_binding=require", "needs TLS"),
        ("gssencmode=require", "gssencmode asks"),
        ("require_auth=scram-sha-256", "require_auth asks"),
        ("ssl=hunter2", "ssl takes"),
        ("sslmode=", "sslmode is empty"),
        ("service=hunter2", "does not have the service"),
    ],
)
def test_a_fault_is_named_without_any_value(options, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        read_url(f"postgresql://ann:hunter2@db/a?{options}")
    assert "hunter2" not in str(raised.value)


def test_the_keyword_form_is_not_taken_for_the_name_of_a_file():
    with pytest.raises(StartupError, match="as a URL") as raised:
        load({}, store="host=db dbname=a password=hunter2")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ("sslmode=verify-ca&channel_binding=require", "verify-full"),
        ("ssl=verify-full", "verify-full"),
        ("ssl=True", "require"),
        ("ssl=true&sslmode=prefer", "require"),
        ("ssl=true&sslmode=verify-ca", "verify-ca"),
        ("requiressl=0&sslmode=disable", "disable"),
    ],
)
def test_the_strictest_wish_for_tls_holds(options, mode):
    assert options_of(f"db?sslrootcert={__file__}&{options}")["sslmode"] == mode


def test_a_protection_that_a_variable_asks_for_is_given_or_refused(monkeypatch):
    monkeypatch.setenv("PGREQUIRESSL", "1")
    assert options_of("db")["sslmode"] == "require"
    monkeypatch.setenv("PGREQUIREAUTH", "scram-sha-256")
    with pytest.raises(StartupError, match="PGREQUIREAUTH"):
        options_of("db")


def test_a_service_is_read_under_the_url_and_over_the_variables(monkeypatch, tmp_path):
    (file := tmp_path / ".pg_service.conf").write_text(
        "[shop]\nhost=db\ndbname=a\npassword=5%hunter2\nsslmode=require\n"
        f"[bound]\nchannel_binding=require\nsslrootcert={__file__}\n"
    )
    monkeypatch.setenv("PGSSLMODE", "disable")
    monkeypatch.setenv("PGSERVICE", "shop")
    read = {"host": "db", "dbname": "b", "password": "5%hunter2", "sslmode": "require"}
    assert options_of("/b") == read
    assert options_of("db?service=bound&sslmode=require")["sslmode"] == "verify-full"
    file.write_text("password=hunter2")
    with pytest.raises(StartupError, match="cannot be read") as raised:
        options_of("")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("password", ["1234?a=b", "/hunter2?a=b"])
def test_a_password_is_not_taken_for_a_port_or_a_database(password):
    with pytest.raises(StartupError, match="percent-encode"):
        options_of(f"ann:{password}@db/a")
