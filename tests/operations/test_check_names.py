"""`sojourn check` on workflows' providers, hooks, addresses, and names that lead nowhere."""

import socket
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from sojourn_server.cli import trials
from sojourn_server.config import load
from sojourn_server.providers import CheckProvider, Pass
from sojourn_server.testing import Reply, ScriptedModel
from tests.operations.support import pay


@pytest.fixture
async def site():
    async def answer(request):
        return web.Response(text="Yes.", status=200 if request.path in known else 404)

    known, app = ("/policy", "/v1/traces"), web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with HttpServer(app) as server:
        yield str(server.make_url("")).rstrip("/")


@pytest.fixture
def dead():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


async def failures(folder, **sections):
    config = load({"folder": str(folder), **sections})
    return {result.subject: result.detail async for result in trials.check(config) if not result[1]}


def workflow(checks, evidence):
    inputs = {name: f"evidence.{name}" for name in evidence}
    step = {"participant": "default", "task": "Work.", "checks": [*checks], "inputs": inputs}
    return {"checks": checks, "evidence": evidence, "workflows": {"w": {"steps": {"s": step}}}}


async def test_sound_providers_pass_and_no_check_is_run(tmp_path, site, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", site)
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Begin"]):
        subprocess.run([*git, *command], check=True)
    (tmp_path / "notes.txt").write_text("Notes.")
    (script := tmp_path / "lint.sh").write_text("#!/bin/sh\ntouch ran\n")
    script.chmod(0o700)
    checks = {
        "script": {"command": ["./lint.sh"]},
        "program": {"command": ["lint.sh"], "env": {"PATH": "."}},
        "whole": {"command": [sys.executable]},
        "judge": {"judge": "demo:echo", "criteria": "Good."},
        "person": {"approval": "Good?"},
        "function": {"python": lambda answer: True},
        "later": {"bind_later": True},
    }
    evidence = {
        "diff": {"git": "."},
        "notes": {"file": "notes.txt"},
        "page": {"url": f"{site}/policy"},
        "order": {"url": f"{site}/orders/{{input.id}}"},
    }
    sections = workflow(checks, evidence)
    sections["evidence"] = evidence | {"report": {"file": "report.md"}}
    later = {"participant": "default", "task": "Go.", "inputs": {"r": "evidence.report"}}
    sections["workflows"]["w"]["steps"]["later"] = later | {"after": ["s"]}
    sections |= {"providers": {"spare": {"base_url": site}}, "telemetry": {"traces": True}}
    assert await failures(tmp_path, **sections) == {}
    assert not (tmp_path / "ran").exists()


async def test_each_provider_that_cannot_work_is_named(tmp_path, site, dead, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{site}/elsewhere")
    checks = {"test": {"command": ["pytset"]}, "judge": {"judge": "dead:m", "criteria": "Good."}}
    evidence = {
        "diff": {"git": ".", "baseline": "no-such-branch"},
        "notes": {"file": "notse.txt"},
        "page": {"url": f"{site}/polciy"},
        "order": {"url": f"{dead}/orders/{{input.id}}?key=hunter2"},
    }
    keyless = {"base_url": site, "api_key_env": "NO_SUCH_KEY"}
    providers = {"dead": {"base_url": dead}, "spare": {"base_url": dead}, "keyless": keyless}
    sections = workflow(checks, evidence) | {"providers": providers, "telemetry": {"traces": True}}
    found = await failures(tmp_path, **sections)
    causes = {
        "traces": "takes no spans",
        "check test": "no program 'pytset' on its PATH",
        "evidence diff": "there is no baseline",
        "evidence notes": "no file notse.txt, and workflows.w.steps.s begins with it",
        "evidence page": "not found",
        "evidence order": f"cannot reach {dead}",
        "model dead:m": "",
        "provider keyless": "NO_SUCH_KEY is not set",
        "provider spare": f"cannot reach {dead}",
    }
    assert found.keys() == causes.keys()
    assert [name for name, cause in causes.items() if cause not in found[name]] == []
    assert "hunter2" not in str(found)


async def test_names_that_lead_nowhere_fail(tmp_path, monkeypatch):
    class Demanding(CheckProvider):
        def requires(self, pin):
            return ["needed"]

        async def check(self, pin, answer, required):
            return Pass()

    monkeypatch.setenv("CHECK_TOKEN", "swordfish" * 4)
    sections = workflow({"demanding": {"python": Demanding()}}, {})
    sections["checks"] |= {"needed": {"approval": "Good?"}, "forgotten": {"approval": "Good?"}}
    token = {"token_env": "CHECK_TOKEN", "tenant": "acme", "agents": ["defualt"]}
    sections |= {"tokens": {"shop": token}, "tenants": {"acem": {}, "acme": {}}}
    assert await failures(tmp_path, **sections, tools={"pay": {"python": pay}}) == {
        "tenants.acem": "no token has this tenant (the nearest is 'acme')",
        "tokens": "tokens.shop: there is no [agents.defualt] section",
        "tools.pay": "no agent has it in its `tools`, so no model is offered it",
        "check forgotten": "no workflow uses it",
    }


async def test_with_jwts_any_tenant_may_exist_but_not_any_agent(tmp_path):
    jwt = {"issuer": "a", "audience": "b", "jwks": "absent.json", "user_agents": ["defualt"]}
    found = await failures(tmp_path, jwt=jwt, tenants={"acme": {}})
    assert found.keys() == {"jwt", "jwt.user_agents"}
    assert found["jwt.user_agents"] == "there is no agent 'defualt' (the nearest is 'default')"


async def test_hooks_are_opened_and_closed_and_one_that_fails_is_named(tmp_path):
    steps = []

    def pool():
        steps.append("opened")
        yield
        steps.append("closed")

    def broken():
        raise ConnectionError("the database is away")

    assert await failures(tmp_path, lifespan=[pool]) == {}
    assert steps == ["opened", "closed"]
    assert "the database is away" in (await failures(tmp_path, lifespan=[broken]))["lifespan"]


async def test_a_model_is_asked_with_each_agents_options_but_no_hosted_tool(tmp_path):
    def script(request):
        refused = "sead" in request.body or request.body.get("temperature") == 2
        return Reply(status=400, error="Unknown option.") if refused else "OK."

    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    search = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    agents = {
        "default": {"model": "own:m"},
        "twin": {},
        "thinker": {"extra_body": thinking | search},
        "slip": {"extra_body": {"sead": 7}},
        "hot": {"temperature": 2},
        "spare": {"model": "demo:echo", "fallback_models": ["pondering:m"]},
    }
    with ScriptedModel(script) as model:
        own = model.provider("anthropic")
        providers = {"own": own, "pondering": own | {"extra_body": thinking}}
        found = await failures(tmp_path, agents=agents, providers=providers)
    assert found.keys() == {"model own:m of slip", "model own:m of hot"}
    assert not any(request.hosted_tools for request in model.requests)


async def test_hooks_open_before_providers_start_as_in_a_server(tmp_path):
    opened = []

    class Listening(CheckProvider):
        def subscribe(self, changed):
            assert opened
            return lambda: None

        async def check(self, pin, answer, required):
            return Pass()

    sections = workflow({"listening": {"python": Listening()}}, {})
    assert await failures(tmp_path, **sections, lifespan=[lambda: opened.append(True)]) == {}


async def test_steps_programs_tools_and_placeholders_are_tried_and_no_step_is_run(tmp_path):
    steps = {
        "sound": {"command": ["touch", "ran"]},
        "worker": {"tool": "gpu.resize"},
        "program": {"command": ["no-such-program"]},
        "tool": {"tool": "pay", "inputs": {"amuont": "input"}},
        "typo": {"participant": "default", "task": "Do {inputs.itme}.", "for_each": "input"},
    }
    sections = {"tools": {"pay": {"python": pay}}, "workers": {"gpu": {}}}
    found = await failures(tmp_path, workflows={"w": {"steps": steps}}, **sections)
    assert "no program 'no-such-program'" in found.pop("step w.program")
    assert "it has the input 'amuont'" in found.pop("step w.tool")
    assert "(the nearest is 'item')" in found.pop("workflows.w.steps.typo")
    assert not found and not (tmp_path / "ran").exists()


async def test_what_looks_like_a_placeholder_and_cannot_be_filled_is_named(tmp_path):
    def task(text, **keys):
        return {"participant": "default", "task": text, **keys}

    script = ["sh", "-c", "echo ${item} {item}", "${item}", "{instance}", "{}"]
    steps = {
        "sound": task('{input.version} {input.any.x} {"a": 1} {name} {steps.z}'),
        "script": {"command": script, "for_each": "input.any"},
        "typo": task("Ship {input.versoin}."),
        "bound": task("Ship.", when="input.froce"),
        "asked": task("Ship.", checks=["ask"]),
        "item": {"command": ["echo", "--to={item.name}"], "for_each": "input.any"},
        "step": task("Read {steps.sound}."),
        "folder": task("Work in {instance}."),
        "spaced": task("Ship { input.version }."),
    }
    schema = {"properties": {"version": {}, "any": {}}, "additionalProperties": False}
    workflows = {"w": {"steps": steps, "input_schema": schema}}
    found = await failures(
        tmp_path, workflows=workflows, checks={"ask": {"approval": "{input.n}?"}}
    )
    wanted = {
        "typo": "no 'versoin' (the nearest is 'version')",
        "bound": "input.froce is never there",
        "asked": "input.n is never there",
        "item": "write {inputs.item.name}",
        "step": 'add inputs.NAME = "steps.sound"',
        "folder": "{instance} names a folder",
        "spaced": "write {input.version}",
    }
    for name, words in wanted.items():
        assert words in found.pop(f"workflows.w.steps.{name}")
    assert not found
