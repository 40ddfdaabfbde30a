import contextlib

import pytest

import sojourn
from sojourn_server.testing import ScriptedServer


@pytest.fixture
def start(tmp_path):
    """`client, model = start(script, **agent)` replaces the server, and keeps the store."""
    with contextlib.ExitStack() as stack:

        def restart(script=None, *, api="openai-chat", config=(), **agent):
            stack.close()
            store = str(tmp_path / "sojourn.db")
            server = ScriptedServer(
                script, {"agents": {"default": agent}}, api=api, store=store, **dict(config)
            )
            stack.enter_context(server)
            return stack.enter_context(sojourn.Client(server.address)), server.model

        yield restart
