"""Plants bugs in a running server, and sees what comes of them."""

from sojourn import v1 as pb
from tests.harness import kinds


class Bug(Exception):
    pass


def plant(monkeypatch, owner, name, when=lambda *_: True, times=1):
    """Makes a function raise on the first calls that `when` picks. Gives a list of those calls."""
    real, raised = getattr(owner, name), []

    def buggy(*arguments, **keywords):
        if len(raised) < times and when(*arguments):
            raised.append(arguments)
            raise Bug(name)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, buggy)
    return raised


def spy(monkeypatch, owner, name):
    """Gives a list that gains the arguments of each call."""
    real, calls = getattr(owner, name), []

    def noting(*arguments, **keywords):
        calls.append([list(each) if type(each) is list else each for each in arguments])
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, noting)
    return calls


def logged(caplog, kind=Bug):
    """How many tracebacks of this kind the server has logged."""
    records = [r for r in caplog.records if r.exc_info and r.name.startswith("sojourn_server")]
    return sum(isinstance(record.exc_info[1], kind) for record in records)


async def count(client, kind, session_id="s"):
    return kinds(await client.events(session_id)).count(kind)


async def assert_takes_a_message(client, session_id="s"):
    result = (await client.run("Still there?", session_id)).turn.result
    assert result.status == pb.TURN_STATUS_COMPLETED, result
