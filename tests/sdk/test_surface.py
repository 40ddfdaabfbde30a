"""What holds without a server."""

import inspect
import socket
import subprocess
import sys

import grpc
import pytest

import sojourn


def loaded_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


@pytest.fixture
def nobody():
    """The address of a port that this test holds, and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_the_schema_imports_without_the_sdk():
    assert not loaded_after("from sojourn import v1") & {"grpc", "asyncio", "sojourn._errors"}


def test_the_sdk_imports_no_other_library():
    others = {"pydantic", "google.rpc", "grpc_status", "httpx", "sojourn_server"}
    assert not loaded_after("from sojourn import *") & others


@pytest.mark.parametrize("name", ["Client", "Session", "Stream", "Workflow"])
def test_both_apis_have_the_same_documented_methods(name):
    blocking, awaited = getattr(sojourn, name), getattr(sojourn, f"Async{name}")
    assert public(blocking) == public(awaited)
    assert [method for method in public(blocking) if not getattr(blocking, method).__doc__] == []


def test_both_clients_take_the_same_options():
    options = sojourn._client.ClientOptions.__optional_keys__
    assert {"address", *options} == set(inspect.signature(sojourn.AsyncClient).parameters)


@pytest.mark.parametrize("use", [lambda s: s.call("hi"), lambda s: s.cast("hi")])
def test_a_server_that_was_never_there_is_not_waited_for(connect, nobody, use):
    with pytest.raises(sojourn.UnavailableError, match=f"cannot reach .* at {nobody}") as raised:
        use(connect(nobody, reconnect_timeout=3600).session())
    assert (raised.value.code, raised.value.reason) == (grpc.StatusCode.UNAVAILABLE, "UNREACHABLE")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: s.call("a\ud800"), "text holds the lone surrogate U.D800"),
        (lambda s: s.steer("\udfff"), "text holds the lone surrogate U.DFFF"),
        (lambda s: s.cast("a", context={"k": "\ud800"}), "context holds the lone surrogate"),
        (lambda s: s.cast("a", deny_tools=["\ud800"]), "deny_tools holds the lone surrogate"),
        (lambda s: s.fork(metadata={"k": "\ud800"}), "metadata holds the lone surrogate"),
        (lambda s: s.anchor("\ud800"), "label holds the lone surrogate"),
        (lambda s: s.call(7), "text cannot be 7"),
        (lambda s: s.call("a", top_k=-1), "top_k cannot be -1"),
        (lambda s: s.call("a", deny_tools="refund"), "deny_tools must be a list"),
        (lambda s: s.call("a", attachments="a.png"), "attachments must be a list"),
        (lambda s: s.call("a", attachments=["/dev/zero"]), "larger than 32 MiB"),
        (lambda s: s.call("a", output=int), "must be a Pydantic model or a JSON Schema"),
        (lambda s: s.call("a", context=float("nan")), "context is not JSON"),
        (lambda s: s.wait(-1), "turn cannot be -1"),
        (lambda s: next(s.events(-1)), "after_seq cannot be -1"),
        (lambda s: s.start_loop("a", unlimited=True), "one of every, cron, on_signal and planner"),
        (lambda s: s.start_loop("a", every="soon"), "every must be a duration"),
        (lambda s: s.start_loop("a", every=1e30), "every is out of range"),
        (lambda s: s.chat("/nonsense"), "there is no command /nonsense"),
        (lambda s: s.chat("/anchor"), "usage: /anchor LABEL"),
        (lambda s: s.chat("/new york is large"), "usage: /new"),
        (lambda s: s.chat("/loop 5m"), "usage: /loop"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(connect, nobody, use, message):
    with pytest.raises(sojourn.InvalidArgumentError, match=message):
        use(connect(nobody).session())


def test_a_misspelt_option_is_named(connect, nobody):
    with pytest.raises(TypeError, match="no option 'temprature'"):
        connect(nobody).session().call("hi", temprature=1)


def test_a_request_over_the_limit_is_not_sent(connect, nobody):
    with pytest.raises(sojourn.ResourceExhaustedError, match="32 MiB"):
        connect(nobody).session().call("x" * 2**25)


def test_a_closed_client_says_so(connect, nobody):
    client = connect(nobody)
    client.close()
    with pytest.raises(sojourn.SojournError, match="the client is closed"):
        client.session().call("hi")


# An AsyncClient makes no channel until it is used, so none of these addresses is contacted.
@pytest.mark.parametrize("address", ["example.invalid:1", "192.0.2.1:1", "localhost.invalid:1"])
def test_a_token_does_not_leave_the_machine_in_clear_text(address):
    with pytest.raises(sojourn.InvalidArgumentError, match="clear text") as raised:
        sojourn.AsyncClient(address, token="s3cret")
    assert "s3cret" not in str(raised.value)
    sojourn.AsyncClient(address, token="s3cret", tls=True)
    sojourn.AsyncClient(address, token="s3cret", allow_cleartext_token=True)
    for local in ("localhost:1", "127.0.0.2:1", "[::1]:1"):
        sojourn.AsyncClient(local, token="s3cret")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "http://localhost:1"}, "must be HOST:PORT"),
        ({"address": "localhost"}, "must be HOST:PORT"),
        ({"token": "s3cret\n"}, "no space or line break"),
        ({"tls": sojourn.Tls(key=__file__)}, "give both or neither"),
        ({"tls": sojourn.Tls(ca=__file__)}, "not a PEM file"),
    ],
)
def test_bad_connection_settings_are_named(arguments, message):
    with pytest.raises(sojourn.InvalidArgumentError, match=message):
        sojourn.AsyncClient(**arguments)
