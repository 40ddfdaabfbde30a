"""A token comes from a function, and its expiry goes unnoticed."""

import asyncio
import io
import os
import threading
import time

import pytest

import sojourn
from sojourn_server.testing import Gate, Reply
from tests.access.support import ALL, Issuer
from tests.sdk.support import joined, kinds, until


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def config(issuer):
    return {"jwt": issuer.config()}


class Login:
    """Gives real JWTs, each for the next of these seconds and then always for the last."""

    def __init__(self, issuer, *lifetimes):
        self._issuer, self._lifetimes, self.expiries = issuer, lifetimes, []

    def __call__(self):
        lifetime = self._lifetimes[min(len(self.expiries), len(self._lifetimes) - 1)]
        self.expiries.append(int(time.time()) + lifetime)
        return self._issuer.token(exp=self.expiries[-1], scope=ALL)

    def outlive(self):
        expiry = self.expiries[-1]
        until(lambda: time.time() > expiry + 0.2)


@pytest.mark.parametrize("is_async", [False, True])
def test_many_callers_share_one_token_and_one_renewal(server, connect, issuer, threads, is_async):
    login = Login(issuer, 3, 600)

    async def awaited():
        await asyncio.sleep(0)
        return login() + "\n"

    client = connect(server.address, token=awaited if is_async else login)
    client.session().info()
    login.outlive()
    replies = threads.map(lambda _: client.session().call("hi").text, range(16))
    assert set(replies) == {"You said: hi"} and len(login.expiries) == 2


def test_a_token_is_renewed_before_its_expiry_and_serves_on_if_that_fails(
    server, connect, issuer, monkeypatch
):
    tokens, asked, now = [issuer.token(), issuer.token()], [], time.time()
    client = connect(server.address, token=lambda: asked.append(1) or tokens.pop())
    for ahead, count in ((0, 1), (500, 1), (560, 2), (590, 3), (590, 3)):
        clock = type("Clock", (), {"time": lambda a=ahead: now + a, "monotonic": time.monotonic})
        monkeypatch.setattr("sojourn._token.time", clock)
        client.session().info()
        assert len(asked) == count


def test_streams_outlive_their_tokens_and_lose_and_repeat_nothing(
    server, connect, issuer, model, threads
):
    login = Login(issuer, 3)
    client = connect(server.address, token=login)
    model.add(Reply(["One, ", gate := Gate(), "two."]), "Three.")
    (session := client.session()).info()

    def follow():
        seen = []
        for event in session.events(follow=True):
            seen.append(event)
            if kinds(seen).count("turn_finished") == 2:
                break
        return seen

    following, batches = threads.submit(follow), client.watch_sessions()
    watching = threads.submit(next, batches)
    streaming = threads.submit(lambda: joined(session.stream("Count.")))
    until(lambda: model.requests and len(login.expiries) > 2)
    gate.open()
    assert streaming.result(30) == "One, two."
    assert [each.id for each in watching.result(30).sessions] == [session.id]
    login.outlive()
    assert session.call("More.").text == "Three."
    assert [each.last_result.text for each in next(batches).sessions] == ["Three."]
    assert following.result(30) == list(session.events())
    assert len(model.requests) == 2


def test_a_transfer_outlives_its_token(server, connect, issuer):
    login = Login(issuer, 3)
    client = connect(server.address, token=login)
    session = client.session()
    for _ in range(3):
        picture = b"\x89PNG\r\n\x1a\n" + os.urandom(4_000_000)
        session.call(
            "Look.", attachments=[sojourn.v1.Attachment(media_type="image/png", data=picture)]
        )

    class Slow(io.BytesIO):
        def write(self, data):
            if not self.tell():
                login.outlive()
            return super().write(data)

        def read(self, size):
            if self.tell():
                login.outlive()
            return super().read(size)

    session.export(file := Slow())
    file.seek(0)
    assert client.import_session(file, id="copy").info().last_result.text


@pytest.mark.parametrize("first", [{"exp": 1}, {"aud": "another"}])
def test_every_kind_of_call_goes_again_after_a_refusal(server, connect, issuer, first):
    def refused_once():
        tokens = [issuer.token(scope=ALL), issuer.token(**first)]
        return connect(server.address, token=tokens.pop)

    assert refused_once().session("s", agent="default").call("x" * 100_000).text
    refused_once().session("s").cast("Once.")
    refused_once().session("s").export(file := io.BytesIO())
    refused_once().import_session(io.BytesIO(file.getvalue()), id="copy")
    assert next(refused_once().watch_sessions()).sessions
    assert kinds(refused_once().session("s").events()).count("turn_queued") == 2
    with pytest.raises(sojourn.NotFoundError):
        refused_once().delete_session("never-made")


USES = [
    lambda client: client.session().info(),
    lambda client: client.session().call("hi"),
    lambda client: next(client.watch_sessions()),
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("claims", "reason"), [({"exp": 1}, "TOKEN_EXPIRED"), ({"aud": "another"}, "UNAUTHENTICATED")]
)
def test_bad_tokens_end_in_a_clear_error(server, connect, issuer, use, claims, reason, monkeypatch):
    monkeypatch.setattr("sojourn._token._PAUSES_AFTER_EXPIRY", (0, 0.01, 0.01))
    asked = []
    client = connect(server.address, token=lambda: asked.append(1) or issuer.token(**claims))
    with pytest.raises(sojourn.UnauthenticatedError, match="the token function gives") as raised:
        use(client)
    assert raised.value.reason == reason and 2 <= len(asked) <= 8


@pytest.mark.parametrize(
    ("answer", "problem"),
    [(OSError("s3cret"), "raised OSError"), (None, "NoneType"), ("s3cret\nx: y", "line break")],
)
def test_a_failing_function_is_named_and_asked_again_later(
    server, connect, issuer, answer, problem
):
    answers = [issuer.token(), *[answer] * len(USES)]

    def token():
        if isinstance(given := answers.pop(), Exception):
            raise given
        return given

    client = connect(server.address, token=token)
    for use in USES:
        with pytest.raises(sojourn.UnauthenticatedError, match=problem) as raised:
            use(client)
        assert raised.value.reason == "TOKEN_FUNCTION_FAILED" and "s3cret" not in str(raised.value)
    assert client.session().call("hi").text


def test_a_function_that_hangs_is_given_up(server, connect, issuer, monkeypatch):
    steps, released = [issuer.token, lambda: released.wait()], threading.Event()
    client = connect(server.address, token=lambda: steps.pop()())
    with monkeypatch.context() as patch:
        patch.setattr("sojourn._token.FUNCTION_SECONDS", 0.05)
        with pytest.raises(sojourn.UnauthenticatedError, match="no answer"):
            client.session().info()
    assert client.session().call("hi").text
    released.set()


async def test_a_cancelled_caller_does_not_end_the_renewal_for_others(server, issuer):
    asked, answer = [], asyncio.Event()

    async def token():
        asked.append(1)
        await answer.wait()
        return issuer.token()

    async with sojourn.AsyncClient(server.address, token=token) as client:
        first, second = (asyncio.create_task(client.session().info()) for _ in range(2))
        await asyncio.to_thread(until, lambda: asked)
        first.cancel()
        answer.set()
        assert (await second).id and asked == [1]


def test_a_functions_token_does_not_travel_in_clear_text():
    with pytest.raises(sojourn.InvalidArgumentError, match="clear text"):
        sojourn.Client("sojourn.invalid:1", token=lambda: "secret")
