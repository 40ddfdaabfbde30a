"""The configs that a simulated server may start with."""

import json
from dataclasses import replace

from msgspec import structs

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config
from sojourn_server.config.bindings import Check
from sojourn_server.config.providers import Provider
from sojourn_server.config.settings import Planner
from sojourn_server.config.tools import McpServer, PythonTool, Worker
from sojourn_server.config.workflows import Step, Workflow
from sojourn_server.core.own_tools import ASK_USER
from sojourn_server.core.policy import Policy, ToolRule

MCP_SERVER, MCP_TOOL = "depot", "ship"
SECTION, WORKER_TOOLS = "floor", ("pack", "weigh")
_PYTHON_TOOLS = ("look", "pay", "post")
TOOLS = (*_PYTHON_TOOLS, MCP_TOOL, *WORKER_TOOLS)
_ALL_TOOLS = (*_PYTHON_TOOLS, MCP_SERVER, SECTION, ASK_USER.source)
_SOURCES = {MCP_TOOL: MCP_SERVER} | dict.fromkeys(WORKER_TOOLS, SECTION)
STEP_TOOLS = {"a": "pay", "b": "post", "c": f"{SECTION}.pack", "d": f"{MCP_SERVER}.{MCP_TOOL}"}
"""What each step of a workflow calls, where it has no participant."""
CLIENT_TOOLS = ("locate", "sign")
NUMBER_SCHEMA = '{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"]}'
PROVIDERS = {name: Provider(api="demo") for name in ("main", "spare")}
AGENTS = ("default", "other")
INPUT = {"key": "value", "n": 1, "yes": True, "no": False, "list": ["x", "y", "z"], "empty": []}
WORKFLOW, WORKFLOW_INPUT = "errand", json.dumps(INPUT)
"""The workflow that loops and agents start."""
TIGHT = ("tight delegation", "tight delegation and workflows")
"""The kinds of run whose trees have small budgets."""
_CODE = "never:imported"  # the core only asks whether there is any

_REVIEW_RATES = {"cut calls": 0.05, "relayed delegation": 0.7, "workers": 0.1, "questions": 0.1}
_BACKGROUND_RATES = {
    "background": 0.8,
    "background delegation": 0.7,
    "workers": 0.3,
    "questions": 0.3,
}
_WITH_SECRETS = ("delegation", "background", "background delegation", "questions")
_STRICTER = {
    "input_guards": (_CODE,),
    "tool_guards": (_CODE,),
    "output_guards": (_CODE,),
    "context_window": 400,
    "max_parallel_calls": 1,
    "repairs": 0,
    "patience": 20,
    "question_timeout": 30,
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
    "max_background_calls": 1,
}


def generous():
    rules = {name: {"secrets": ()} for name in TOOLS}
    return _policy(rules, PROVIDERS, {name: {} for name in AGENTS})


def any_policy(chance, *, kind, complete=False):
    """Unless it must be complete, it may lack an agent or a provider that a session uses."""
    cuts_calls = kind in ("cut calls", "background")
    likely = ["retry"] if cuts_calls else ["reconcile"]
    in_background = _BACKGROUND_RATES.get(kind, 0.05)
    rules = {
        name: {
            "background": chance.random() < in_background,
            "on_crash": chance.choice(["report", "retry", "reconcile", *likely]),
            "review": chance.random() < _REVIEW_RATES.get(kind, 0.3),
            "has_predicate": chance.random() < (0.5 if cuts_calls else 0.15),
            "review_timeout": chance.choice([None, 30]),
            "alone": chance.random() < (0.5 if kind in ("background", "workers") else 0.15),
            "secrets": ("token",) if name == "post" and kind in _WITH_SECRETS else (),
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
    for settings in agents.values():
        settings["background"] = chance.random() < (0.3 if kind in TIGHT else in_background)
        if kind in TIGHT:
            settings["max_tokens"] = chance.choice([150, 400, 1500])
            settings["max_subagents"] = chance.choice([2, 5, 12])
            settings["max_session_tokens"] = chance.choice([0, 0, 2000])
        if "workflows" in kind and settings.get("max_depth") != 1:
            settings["workflows"] = (WORKFLOW,)
    return _policy(rules, providers, agents, background=chance.random() < 0.2)


def edited(policy, chance):
    """The same policy after an operator has edited its agents."""
    edits = {
        "instructions": ["", "Be brief.", "Be kind."],
        "model": [f"{name}:{model}" for name in policy.config.providers for model in ("a", "b")],
        "temperature": [None, 0.5],
        "max_steps": [3, 200],
        "tools": [_ALL_TOOLS, _ALL_TOOLS, TOOLS[:1]],
        "pin": [False, False, True],
    }
    agents = {}
    for name, agent in policy.config.agents.items():
        chosen = {key: chance.choice(each) for key, each in edits.items() if chance.random() < 0.4}
        agents[name] = structs.replace(agent, **chosen)
    return replace(policy, config=structs.replace(policy.config, agents=agents))


def before_listing(policy):
    """The policy of a server that has started before its MCP server has answered."""
    tools = {name: rule for name, rule in policy.tools.items() if name != MCP_TOOL}
    return replace(policy, tools=tools, unlisted={MCP_SERVER: "it is starting"})


def before_any_worker(policy):
    """The policy of a server to which no worker has offered its tools yet."""
    tools = {name: rule for name, rule in policy.tools.items() if rule.source != SECTION}
    return replace(policy, tools=tools, unoffered=(SECTION,))


def _settings(chance):
    settings = {key: value for key, value in _STRICTER.items() if chance.random() < 0.3}
    settings |= {key: value for key, value in _LIMITS.items() if chance.random() < 0.1}
    return settings | {"max_repeated_calls": chance.choice([1, 10])}


def _errand(agents, background):
    first, *others = agents
    steps = {
        "a": Step(participant=first, task="Begin.", inputs={"it": "input"}, checks=("lint",)),
        "b": Step(participant=(*others, first)[0], task="Go on.", attempts=1),
    }
    return Workflow(steps=steps, input_schema={"type": "object"}, background=background)


def _policy(rules, providers, agents, background=False):
    usual = {"model": f"{next(iter(providers))}:model", "providers": (*providers,)}
    usual["tools"] = _ALL_TOOLS
    on_crash = rules[MCP_TOOL].get("on_crash", "report")
    config = Config(
        max_queued_turns=4,
        providers=providers,
        agents={name: Agent(**usual | settings) for name, settings in agents.items()},
        tools={name: PythonTool(python=_CODE) for name in _PYTHON_TOOLS},
        workers={SECTION: Worker()},
        mcp={MCP_SERVER: McpServer(command=("never",), on_crash=on_crash)},
        workflows={
            "any": Workflow(steps={name: Step(tool=t) for name, t in STEP_TOOLS.items()}),
            WORKFLOW: _errand(agents, background),
        },
        checks={"lint": Check(bind_later=True)},
        planners={"planner": Planner(python=_CODE)},
    )
    tools = {
        name: ToolRule(
            pb.ToolDefinition(name=name, parameters_json=NUMBER_SCHEMA),
            runner="worker" if name in WORKER_TOOLS else "server",
            source=_SOURCES.get(name, name),
            timeout=100 if name in WORKER_TOOLS else None,
            **rule,
        )
        for name, rule in rules.items()
    }
    return Policy(config, tools | {ASK_USER.source: ASK_USER})
