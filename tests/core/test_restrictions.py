"""Narrowing, for the tools of a section and for sessions that release 0.1.0 stored."""

import functools
import itertools

from sojourn import v1 as pb
from sojourn_server.core import features, fold  # noqa: F401
from sojourn_server.core.restrictions import narrow, tool_test
from sojourn_server.core.session import spec
from sojourn_server.core.state import State
from tests.simulation import configs

POLICY = configs.generous()
USUAL = spec.configured_spec("default", POLICY.config.agents["default"])


def folded(*bodies):
    state = State()
    for seq, body in enumerate(bodies, 1):
        fold.apply(state, pb.Event(seq=seq, **body))
    return state


def created(**wanted):
    agent, restrictions = spec.created(POLICY, pb.AgentSpec(**wanted))
    return folded({"session_created": {"agent": agent, "restrictions": restrictions}})


def tools(state):
    return POLICY.tools_of(state).keys() & configs.TOOLS


def as_other(state):
    agent, restrictions = spec.updated(
        POLICY, state, pb.UpdateAgentCommand(agent={"name": "other"})
    )
    return State(agent=agent, restrictions=restrictions)


def test_narrowing_allows_just_what_both_allow_in_any_order():
    lists = [[], ["look", "floor"], ["look", "pack"], ["weigh", "depot", "pay"], ["pack", "weigh"]]
    for names in itertools.permutations(lists, 2):
        states = [created(tools={"names": each}) for each in names]
        both = functools.reduce(narrow, (state.restrictions for state in states))
        assert both == narrow(states[1].restrictions, states[0].restrictions) == narrow(both, both)
        allowed = {
            name for name in configs.TOOLS if tool_test(both)(name, POLICY.tools[name].source)
        }
        assert allowed == tools(states[0]) & tools(states[1])


def test_one_tool_that_was_kept_of_a_section_is_all_that_the_next_agent_has_of_it():
    assert tools(as_other(created(tools={"names": ["pack"]}))) == {"pack"}


def test_what_a_first_release_session_lacks_counts_as_taken_away():
    (agent := pb.AgentSpec()).CopyFrom(USUAL)
    agent.tools.names[:], agent.max_session_tokens = ["look", "pack"], 500
    updated = as_other(folded({"session_created": {"agent": agent}}))
    assert (tools(updated), updated.agent.max_session_tokens) == ({"look", "pack"}, 500)


def moved(state):
    update = pb.UpdateAgentCommand(agent={"name": "other"}, keep_overrides=True)
    agent, restrictions = spec.updated(POLICY, state, update)
    return State(agent=agent, restrictions=restrictions)


def test_a_session_whose_agent_was_renamed_gains_no_tool():
    kept = pb.Restrictions(agent_tools={"gone": {"names": ["look"]}})
    agent = pb.AgentSpec(name="gone", revision="1", tools={"names": ["look"]})
    recorded = folded({"session_created": {"agent": agent, "restrictions": kept}})
    assert tools(moved(recorded)) == {"look"}

    agent.MergeFrom(pb.AgentSpec(instructions="Mine.", max_session_tokens=500))
    agent.ClearField("revision")
    state = moved(folded({"session_created": {"agent": agent}}))
    assert (tools(state), state.agent.max_session_tokens) == ({"look"}, 500)
    assert (state.agent.instructions, state.agent.pin) == ("Mine.", True)


def test_a_first_release_child_keeps_the_denials_of_its_task():
    child = folded(
        {"session_created": {"agent": USUAL, "parent": {"ancestors": ["parent"]}}},
        {"turn": 1, "order_taken": {"number": 5, "assignment": True}},
        {"turn": 1, "turn_queued": {"options": {"deny_tools": ["pay", "weigh"]}}},
    )
    assert tools(child) == {*configs.TOOLS} - {"pay", "weigh"}
