"""The configs that a simulated server may start with."""

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config
from sojourn_server.config.providers import Provider
from sojourn_server.config.settings import Planner
from sojourn_server.config.tools import PythonTool
from sojourn_server.core.policy import Policy, ToolRule

TOOLS = ("look", "pay", "post", "ship")
CLIENT_TOOLS = ("locate", "sign")
NUMBER_SCHEMA = '{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"]}'
PROVIDERS = {name: Provider(api="demo") for name in ("main", "spare")}
_CODE = "never:imported"  # the core only asks whether there is any

_STRICTER = {
    "input_guards": (_CODE,),
    "tool_guards": (_CODE,),
    "output_guards": (_CODE,),
    "context_window": 400,
    "max_parallel_calls": 1,
    "repairs": 0,
}
_LIMITS = {
    "max_steps": 3,
    "max_tool_calls": 2,
    "max_tokens": 300,
    "max_session_tokens": 2000,
    "max_active_time": 20,
    "max_failed_calls": 1,
    "tools": TOOLS[:2],
}


def generous():
    return _policy({name: {} for name in TOOLS}, {}, PROVIDERS, ("default", "other"))


def any_policy(chance, *, complete=False):
    """Unless it must be complete, it may lack an agent or a provider that a session uses."""
    rules = {
        name: {
            "on_crash": chance.choice(["report", "retry", "reconcile"]),
            "review": chance.random() < 0.3,
            "has_predicate": chance.random() < 0.15,
            "review_timeout": chance.choice([None, 30]),
            "alone": chance.random() < 0.15,
        }
        for name in TOOLS
    }
    settings = {key: value for key, value in _STRICTER.items() if chance.random() < 0.3}
    settings |= {key: value for key, value in _LIMITS.items() if chance.random() < 0.1}
    settings.setdefault("max_repeated_calls", chance.choice([1, 10]))
    providers, agents = PROVIDERS, ("default", "other")
    if not complete and chance.random() < 0.08:
        providers = {"spare": PROVIDERS["spare"]}
    if not complete and chance.random() < 0.08:
        agents = ("other",)
    return _policy(rules, settings, providers, agents)


def _policy(rules, settings, providers, agents):
    model = f"{next(iter(providers))}:model"
    agent = Agent(model=model, providers=tuple(providers), **{"tools": TOOLS} | settings)
    config = Config(
        max_queued_turns=4,
        providers=providers,
        agents=dict.fromkeys(agents, agent),
        tools=dict.fromkeys(TOOLS, PythonTool(python=_CODE)),
        planners={"planner": Planner(python=_CODE)},
    )
    tools = {
        name: ToolRule(
            pb.ToolDefinition(name=name, parameters_json=NUMBER_SCHEMA), source=name, **rule
        )
        for name, rule in rules.items()
    }
    return Policy(config, tools)
