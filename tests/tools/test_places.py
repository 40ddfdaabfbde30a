"""The same functions have the same schemas and results, wherever they run."""

import contextlib
import json
import threading
from typing import Annotated, NamedTuple

import pydantic
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.harness import PATIENCE
from tests.tools.samples import KEY, SAMPLES, State


@contextlib.contextmanager
def on_the_server(script, functions):
    tools = {name: {"python": function} for name, function in functions.items()}
    config = {"tools": tools, "agents": {"default": {"tools": list(tools)}}}
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        yield server.model, client.session()


@contextlib.contextmanager
def in_a_client(script, functions):
    tools = [sojourn.Tool(function, name=name) for name, function in functions.items()]
    with ScriptedServer(script) as server, sojourn.Client(server.address) as client:
        yield server.model, client.session(tools=tools)


@contextlib.contextmanager
def in_a_worker(script, functions):
    tools = [sojourn.Tool(function, name=name) for name, function in functions.items()]
    config = {"workers": {"ours": {}}, "agents": {"default": {"tools": ["ours"]}}}
    with ScriptedServer(script, config) as server, sojourn.Client(server.address) as client:
        worker = sojourn.Worker("ours", tools, server.address)
        (thread := threading.Thread(target=worker.run, daemon=True)).start()
        assert worker.connected.wait(PATIENCE)
        yield server.model, client.session()
        worker.drain()
        thread.join(PATIENCE)


# A place offers functions by name, and yields the scripted model and a session that has them.
PLACES = {"server": on_the_server, "client": in_a_client, "worker": in_a_worker}


class Seen(NamedTuple):
    request: object
    definitions: dict[str, pb.ToolDefinition]
    results: dict[str, pb.ToolResult]


def see(place):
    calls = [Call(name, sample.arguments) for name, sample in SAMPLES.items()]
    functions = {name: sample.function for name, sample in SAMPLES.items()}
    with place([Reply(calls=calls), "Done."], functions) as (model, session):
        assert session.call("Go.").text == "Done."
        events = list(session.events())
        names = {c.id: c.name for event in events for c in event.assistant_message.tool_calls}
        results = (e.tool_finished.result for e in events if e.HasField("tool_finished"))
        return Seen(
            model.requests[0],
            {tool.name: tool for tool in session.tools()},
            {names[result.call_id]: result for result in results},
        )


@pytest.fixture(scope="module")
def seen():
    return {name: see(place) for name, place in PLACES.items()}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("place", PLACES)
def test_a_function_is_offered_and_run_alike(seen, place, name):
    sample, here = SAMPLES[name], seen[place]
    assert list(here.request.tools[name]["properties"]) == sample.offered
    assert here.definitions[name] == seen["server"].definitions[name]
    result = here.results[name]
    outcome = pb.TOOL_OUTCOME_FAILED if sample.failed else pb.TOOL_OUTCOME_SUCCEEDED
    assert (result.content, result.outcome) == (sample.content, outcome)
    assert result.attachments == seen["server"].results[name].attachments


@pytest.mark.parametrize("place", PLACES)
def test_the_provider_learns_nothing_of_a_bound_argument(seen, place):
    sent = seen[place].request.raw.decode()
    assert not [word for word in (KEY, "api_key", "shop's key", "customer") if word in sent]


def test_the_schema_names_an_enums_numbers():
    class Ticket(pydantic.BaseModel):
        state: State

    def find(state: Annotated[State, "Which."], like: Ticket):
        pass

    schema = json.loads(sojourn.Tool(find).parameters_json)
    assert schema["properties"]["state"]["description"] == "Which.\n1 = OPEN, 2 = CLOSED"
    assert schema["$defs"]["State"]["description"] == "1 = OPEN, 2 = CLOSED"
