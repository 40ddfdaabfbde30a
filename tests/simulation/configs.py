"""The configs that a simulated server may start with."""

from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config
from sojourn_server.config.providers import Provider
from sojourn_server.config.settings import Planner
from sojourn_server.config.tools import McpServer, PythonTool
from sojourn_server.core.policy import Policy, ToolRule

TOOLS = ("look", "pay", "post", "ship")
MCP_SERVER, MCP_TOOL = "depot", "ship"
_SOURCES = {name: MCP_SERVER if name == MCP_TOOL else name for name in TOOLS}
CLIENT_TOOLS = ("locate", "sign")
NUMBER_SCHEMA = '{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"]}'
PROVIDERS = {name: Provider(api="demo") for name in ("main", "spare")}
AGENTS = ("default", "other")
_CODE = "never:imported"  # the core only asks whether there is any

_REVIEW_RATES = {"cut calls": 0.05, "relayed delegation": 0.7}
_STRICTER = {
    "input_guards": (_CODE,),
    "tool_guards": (_CODE,),
    "output_guards": (_CODE,),
    "context_window": 400,
    "max_parallel_calls": 1,
    "repairs": 0,
    "patience": 20,
}
_LIMITS = {
    "max_steps": 3,
    "max_tool_calls": 2,
    "max_tokens": 300,
    "max_session_tokens": 600,
    "max_active_time": 20,
    "max_failed_calls": 1,
    "tools": TOOLS[:2],
    "max_children": 1,
    "max_depth": 1,
}


def generous():
    rules = {name: {"secrets": ()} for name in TOOLS}
    return _policy(rules, PROVIDERS, {name: {} for name in AGENTS})


def any_policy(chance, *, kind, complete=False):
    """Unless it must be complete, it may lack an agent or a provider that a session uses."""
    likely = ["retry"] if kind == "cut calls" else ["reconcile"]
    rules = {
        name: {
            "on_crash": chance.choice(["report", "retry", "reconcile", *likely]),
            "review": chance.random() < _REVIEW_RATES.get(kind, 0.3),
            "has_predicate": chance.random() < (0.5 if kind == "cut calls" else 0.15),
            "review_timeout": chance.choice([None, 30]),
            "alone": chance.random() < 0.15,
            "secrets": ("token",) if (kind, name) == ("delegation", "post") else (),
        }
        for name in TOOLS
    }
    providers, names = PROVIDERS, AGENTS
    if not complete and chance.random() < 0.08:
        providers = {"spare": PROVIDERS["spare"]}
    if not complete and chance.random() < 0.08:
        names = ("other",)
    colleagues = {"subagents": names, "handoffs": names} if "delegation" in kind else {}
    window = {"context_window": 400} if kind == "summaries" else {}
    agents = {name: _settings(chance) | colleagues | window for name in names}
    return _policy(rules, providers, agents)


def before_listing(policy):
    """The policy of a server that has started before its MCP server has answered."""
    tools = {name: rule for name, rule in policy.tools.items() if name != MCP_TOOL}
    return replace(policy, tools=tools, unlisted={MCP_SERVER: "it is starting"})


def _settings(chance):
    settings = {key: value for key, value in _STRICTER.items() if chance.random() < 0.3}
    settings |= {key: value for key, value in _LIMITS.items() if chance.random() < 0.1}
    return settings | {"max_repeated_calls": chance.choice([1, 10])}


def _policy(rules, providers, agents):
    usual = {"model": f"{next(iter(providers))}:model", "providers": (*providers,)}
    usual["tools"] = tuple(_SOURCES.values())
    on_crash = rules[MCP_TOOL].get("on_crash", "report")
    config = Config(
        max_queued_turns=4,
        providers=providers,
        agents={name: Agent(**usual | settings) for name, settings in agents.items()},
        tools={name: PythonTool(python=_CODE) for name in TOOLS if name != MCP_TOOL},
        mcp={MCP_SERVER: McpServer(command=("never",), on_crash=on_crash)},
        planners={"planner": Planner(python=_CODE)},
    )
    tools = {
        name: ToolRule(
            pb.ToolDefinition(name=name, parameters_json=NUMBER_SCHEMA),
            source=_SOURCES[name],
            **rule,
        )
        for name, rule in rules.items()
    }
    return Policy(config, tools)
