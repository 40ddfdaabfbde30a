"""A turn's requests keep the shape that they began with, but for what the config takes away."""

import asyncio
import gc
import io
import weakref

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Server
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import command, send
from tests.reload.support import said
from tests.tools.support import RAW_SERVER

OLD = {"model": "scripted:old", "extra_body": {"for_old": 1}}
NEW = {"model": "scripted:new", "extra_body": {"for_new": 1}}


def look() -> str:
    """Looks."""
    return "Seen."


def config(agent, review="never", **keys):
    tools = {"look": {"python": look, "review": review}}
    return {"agent": {"tools": ["look"], **agent}, "tools": tools, **keys}


def strict(request):
    """Each model refuses the other's options. A turn is a call and then an answer."""
    if {"old": "for_new", "new": "for_old"}.get(request.model) in request.body:
        return Reply(status=400, error="Unrecognized request argument supplied")
    return "Done." if request.results else Call("look", {})


def shape(request):
    return request.instructions, {k: v for k, v in request.body.items() if k != "messages"}


def skill(folder, name, text="Do it well."):
    (path := folder / name).mkdir(exist_ok=True)
    (path / "SKILL.md").write_text(f"---\nname: {name}\ndescription: {text}\n---\n{text}\n")
    return str(path)


@pytest.fixture
def across(start):
    """Reloads during a turn's first model call. It gives the site and the turn's requests."""

    async def across(before, after, then=strict, **fields):
        gate, first = Gate(), iter([True])

        def script(request):
            held = Reply(calls=[Call("look", {})], hold=gate)
            return held if next(first, False) else then(request)

        site = await start(script, **before)
        turn = asyncio.create_task(said(site.client, session_id="s", **fields))
        await gate.reached
        await site.reload(**(after(site) if callable(after) else after))
        gate.open()
        assert await turn == "Done."
        return site, *site.model.requests

    return across


async def reviewed(site, **fields):
    await site.client.CreateSession(session_id="s")
    await site.client.submit(command(send={"input": {"text": "hi"}, **fields}))
    return (await site.client.until(lambda s: s.waits and s.hibernated)).waits[0].id


async def approve(client, wait_id):
    await client.submit(command(review={"wait_id": wait_id, "decision": pb.DECISION_APPROVE}))
    session = await client.until(lambda session: not session.active_turn)
    assert session.status == pb.SESSION_STATUS_FINISHED


@pytest.mark.parametrize("keys", [{}, {"tenants": ["default"]}])
async def test_a_turn_keeps_its_models_options_and_the_next_has_the_new(across, keys):
    site, first, second = await across(config(OLD | keys), config(NEW | keys))
    assert shape(second) == shape(first) and second.body["for_old"]
    assert await said(site.client, session_id="s") == "Done."
    assert site.model.requests[-1].model == "new" and site.model.requests[-1].body["for_new"]


@pytest.mark.parametrize("key", ["skills", "memory", "context", "handoffs", "extra_body_for"])
async def test_what_is_added_waits_for_the_next_turn(across, tmp_path, key):
    added = {
        "skills": [skill(tmp_path, "knit")],
        "memory": "session",
        "context": [lambda: "It rains."],
        "handoffs": ["a", "b"],
        "extra_body_for": {"scripted": {"seed": 1}},
    }
    agent, others = {"handoffs": ["a"]}, {name: {"model": "scripted:model"} for name in "ab"}
    before, after = (config(a, agents=others) for a in (agent, agent | {key: added[key]}))
    site, first, second = await across(before, after)
    assert shape(second) == shape(first)
    await said(site.client, session_id="s")
    assert shape(site.model.requests[-1]) != shape(first)


async def test_a_turn_keeps_the_words_of_its_skills_and_colleagues(across, tmp_path):
    def saying(text):
        agent = {"skills": [skill(tmp_path, "knit", text)], "subagents": ["a"], "handoffs": ["a"]}
        return config(agent, agents={"a": {"model": "scripted:model", "description": text}})

    options = {"skills": ["knit"]}
    _, first, second = await across(saying("Old."), lambda _: saying("New."), options=options)
    assert shape(second) == shape(first)


async def test_what_is_taken_away_goes_at_once(across, tmp_path):
    knit, sew = skill(tmp_path, "knit"), skill(tmp_path, "sew")
    others = {name: {"model": "scripted:model"} for name in "ab"}
    before = {"skills": [knit, sew], "memory": "session", "context": [lambda: "It rains."]}
    before = config(before | {"handoffs": ["a", "b"], "subagents": ["a"]}, agents=others)
    after = config({"skills": [sew], "handoffs": ["b"]}, agents=others)
    _, first, second = await across(before, after)
    assert {*first.tools} - {*second.tools} == {"remember", "recall", "forget", "a"}
    assert second.tools["handoff"]["properties"]["agent"]["enum"] == ["b"]
    assert "knit" in first.instructions and "rains" in first.instructions
    assert "knit" not in second.instructions and "rains" not in second.instructions
    assert "- sew:" in second.instructions


async def test_a_turn_keeps_its_fallbacks(across):
    def down(request):
        return Reply(status=404, error="no such model") if request.model == "model" else "Done."

    before, after = (config({"fallback_models": [f"scripted:{name}"]}) for name in "ab")
    _, *requests = await across(before, after, down)
    assert requests[-1].model == "a"


async def test_a_model_that_stands_in_has_its_own_options(across):
    def moved(site):
        return config(NEW | {"model": "other:new"}, providers={"other": site.model.provider()})

    _, _, second = await across(config(OLD), moved)
    assert second.model == "new" and second.body["for_new"]


async def test_a_turn_keeps_its_shape_through_hibernation_and_holds_no_generation(start):
    site = await start(strict, **config(OLD, "always", hibernate_after=0))
    wait_id = await reviewed(site)
    generation = weakref.ref(site.server._started.generations.current)
    await site.reload(**config(NEW | {"memory": "session"}, "always", hibernate_after=0))
    assert "for_old" in (await site.client.PreviewRequest(session_id="s")).body_json
    assert "recall" not in str(await site.client.ListTools(session_id="s"))
    await site.client.until(lambda _: gc.collect() >= 0 and generation() is None)
    await approve(site.client, wait_id)
    assert shape(site.model.requests[1]) == shape(site.model.requests[0])


async def test_a_turn_whose_model_a_client_resets_has_the_new_options(start):
    site = await start(strict, **config(OLD, "always", hibernate_after=0))
    wait_id = await reviewed(site)
    await site.reload(**config(NEW, "always"))
    await site.client.submit(command(update_agent={"reset": ["model"]}))
    await approve(site.client, wait_id)
    assert site.model.requests[-1].model == "new" and site.model.requests[-1].body["for_new"]


async def after_restart(site, wait_id, keys):
    await site.server.stop()
    async with Server(site.config(**keys)) as site.server:
        await approve(site.bearing(None), wait_id)
    return site.model.requests


async def test_a_turn_keeps_its_shape_across_a_restart(start, tmp_path):
    def saying(text, **more):
        agent = {"skills": [skill(tmp_path, "knit", text)], "subagents": ["a"], **more}
        others = {"a": {"model": "scripted:model", "description": text}}
        return config(agent, "always", hibernate_after=0, agents=others)

    def weather(text):
        return lambda: text

    site = await start(strict, **saying("Old.", context=[weather("Rain.")], **OLD))
    wait_id = await reviewed(site, options={"skills": ["knit"]})
    more = {"context": [weather("Rain."), weather("Sun.")], "memory": "session"}
    first, second = await after_restart(site, wait_id, saying("New.", **more, **NEW))
    assert shape(second) == shape(first) and second.body["for_old"]


async def test_an_imported_turn_has_the_settings_of_this_config(start):
    site = await start(strict, **config({"extra_body": {"seed": 1}}, "always", hibernate_after=0))
    wait_id = await reviewed(site)
    await site.reload(**config({"extra_body": {"seed": 2}}, "always"))
    async with sojourn.AsyncClient(site.server.address) as client:
        await client.session("s").export(file := io.BytesIO())
        copy = await client.import_session(io.BytesIO(file.getvalue()), id="copy")
        assert '"seed":2' in (await copy.preview_request()).body_json
    await approve(site.client, wait_id)
    assert site.model.requests[-1].body["seed"] == 1


async def test_a_turn_that_waited_for_its_agent_has_the_settings_that_it_finds(start):
    def with_agent(**keys):
        return config({}, agents={"a": {"model": "scripted:model", **keys}})

    site = await start(lambda _: "Done.", **with_agent(extra_body={"seed": 1}))
    await said(site.client, session_id="s", agent={"name": "a"})
    await site.reload(**config({}))
    await site.client.submit(send("hi"))
    await site.client.until(lambda session: session.waits)
    await site.reload(**with_agent(extra_body={"seed": 2}))
    await site.client.until(lambda session: not session.active_turn)
    assert site.model.requests[-1].body["seed"] == 2


@pytest.mark.parametrize("key", ["extra_body", "extra_body_for"])
async def test_a_pinned_session_is_not_sent_another_models_options(start, key):
    site = await start(strict, **config(OLD))
    await said(site.client, session_id="s", agent={"pin": True})
    body = {"for_new": 1, "store": False}
    options = {key: body if key == "extra_body" else {"scripted": body}}
    await site.reload(**config({"model": "scripted:new", **options}))
    assert await said(site.client, session_id="s") == "Done."
    assert site.model.requests[-1].model == "old" and site.model.requests[-1].body["store"] is False
    # A client that chooses a model gets the agent's options with it.
    await said(site.client, agent={"profile": {"model": "scripted:third"}})
    assert site.model.requests[-1].body["for_new"]


async def test_a_provider_with_another_dialect_has_its_new_options_at_once(start):
    def speaking(api, **body):
        providers = {"scripted": site.model.provider(api) | {"extra_body": body}}
        return config({}, "always", hibernate_after=0, providers=providers)

    site = await start(strict)
    await site.reload(**speaking("openai-chat", seed=1))
    wait_id = await reviewed(site)
    await site.reload(**speaking("anthropic", top_k=2))
    await approve(site.client, wait_id)
    assert "seed" not in (body := site.model.requests[-1].body) and body["top_k"] == 2


async def test_a_turn_keeps_the_instructions_of_an_mcp_server(across):
    def saying(text):
        server = {"command": RAW_SERVER, "env": {"INSTRUCTIONS": text}}
        return config({"tools": ["look", "s"]}, mcp={"s": server})

    site, first, second = await across(saying("Old."), saying("New."))
    assert "Old." in first.instructions and second.instructions == first.instructions
    await said(site.client, session_id="s")
    assert "New." in site.model.requests[-1].instructions


async def test_an_mcp_server_that_is_down_does_not_make_each_round_a_new_policy(start):
    site = await start(mcp={"s": {"command": ["false"]}})
    generations = site.server._started.generations
    assert generations.policy().unlisted and generations.policy() is generations.policy()
