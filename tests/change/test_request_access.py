"""Who can reach what is recorded of a request."""

import contextlib
import io

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.core.units import blob_id_of
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.change.support import rebuilt

PROVIDED = "The balance is 4711."
SCOPES = {"chatter": ["chat"], "admin": ["admin"], "reviewer": ["chat", "admin", "review"]}


@pytest.fixture
def start(tmp_path):
    """`server, clients = start(script, agents)` has a client for each entry of SCOPES."""
    tokens = {}
    for name, scopes in SCOPES.items():
        (file := tmp_path / name).write_text(f"{name}-0123456789abcdef")
        tokens[name] = {"token_file": str(file), "scopes": scopes}
    with contextlib.ExitStack() as stack:

        def begin(script, agents):
            server = stack.enter_context(ScriptedServer(script, {"agents": agents}, tokens=tokens))
            return server, {
                name: stack.enter_context(
                    sojourn.Client(server.address, token=(tmp_path / name).read_text())
                )
                for name in SCOPES
            }

        yield begin


def test_a_guess_at_recorded_context_is_not_confirmed(start):
    guess = blob_id_of(PROVIDED.encode())
    script = ["Hello.", Call("read_result", {"id": guess, "offset": 0}), "None.", "Thanks."]
    agent = {"context": [lambda: PROVIDED], "record_context": True}
    server, clients = start(script, {"default": agent})
    (session := clients["chatter"].session("s", agent="default")).call("Hi.")
    with pytest.raises(sojourn.NotFoundError):
        session.read_blob(guess)
    with pytest.raises(sojourn.NotFoundError):
        session.call("Hi.", attachments=[pb.Attachment(media_type="text/plain", blob_id=guess)])
    session.call("Read it.")
    assert PROVIDED not in server.model.requests[-1].text

    own = pb.Attachment(media_type="text/plain", data=PROVIDED.encode())
    session.call("I have the same bytes.", attachments=[own])
    assert session.read_blob(guess) == PROVIDED.encode()


@pytest.mark.parametrize("later_turns", [0, 1])
def test_unguarded_reasoning_needs_a_reviewer_after_the_guard_has_left_the_config(
    start, later_turns
):
    agent = {"model": "scripted:model"}
    guarded = agent | {"output_guards": [lambda text: None]}
    server, clients = start(lambda _: Reply("Fine.", reasoning="Unjudged."), {"default": guarded})
    session = clients["reviewer"].session("s", agent="default")
    for _ in range(2):
        session.call("Hi.")
    server.server.reload_blocking({"agents": {"default": agent}})
    for _ in range(later_turns):
        session.call("Hi.")
    last, unreviewed = rebuilt(session)[-1], clients["admin"].session("s")
    assert last.exact and b"Unjudged." in last.body
    with pytest.raises(sojourn.SojournError, match="scope review"):
        unreviewed.model_request(last.began_seq)
    with pytest.raises(sojourn.SojournError, match="scope review"):
        unreviewed.export(io.BytesIO())
