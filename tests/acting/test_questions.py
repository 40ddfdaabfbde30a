"""`ask_user`, and tools that ask while they run."""

import asyncio

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Block, Context
from sojourn_server.testing import Call, ScriptedModel, ScriptedServer
from tests.acting.support import ended, outcomes, shown, with_agent, with_tools
from tests.harness import Client, command, reason, refusal, steer

ASK = Call("ask_user", {"question": "Which order?", "choices": ["7", "8"]})
NUMBER = '{"type": "object", "required": ["order"], "properties": {"order": {"type": "integer"}}}'


def answer(wait, **fields):
    return command(answer={"wait_id": wait.id, **fields})


def asking(**settings):
    return with_agent(tools=["ask_user"], **settings)


async def form(context: Context) -> str:
    """It asks as an MCP server's tool does."""
    ended = await context.line.ask(pb.QuestionWait(text="Which order?", schema_json=NUMBER))
    return f"{pb.WaitOutcome.Name(ended.outcome)} {ended.answer}"


def no_lawsuits(text):
    return Block("no") if "lawsuit" in text else None


def with_form(**agent):
    return with_tools(form, agent={"tools": ["form", "ask_user"], **agent})


async def test_a_question_outlives_a_restart_and_the_sdk_answers_it(tmp_path):
    config = asking() | {"store": str(tmp_path / "sojourn.db")}
    with ScriptedModel([ASK, "Order 8 it is."]) as model:
        async with ScriptedServer(model, **config) as s, sojourn.AsyncClient(s.address) as client:
            reply = await client.session("s", agent="default").call("Refund me.")
            (wait,) = reply.waits
            assert (wait.question.text, wait.question.choices) == ("Which order?", ["7", "8"])
            assert reply.status == "waiting" and wait.HasField("expire_time")
        async with ScriptedServer(model, **config) as s, sojourn.AsyncClient(s.address) as client:
            session = client.session("s")
            assert await session.questions() == [wait]
            await session.answer(wait, "8")
            assert (await session.wait()).text == "Order 8 it is."
        assert shown(model) == ["8"]


async def test_it_is_offered_only_where_it_is_listed_and_a_section_can_take_its_name(serve):
    def ask_user(question: str) -> str:
        return "Our own."

    client, model = await serve(["Hello."])
    await client.run("Hello.")
    assert not model.requests[0].tools
    client, model = await serve(
        [Call("ask_user", {"question": "?"}), "Done."], **with_tools(ask_user)
    )
    await client.run("Ask.")
    assert shown(model) == ["Our own."]


async def test_a_bad_or_second_answer_is_refused(serve):
    client, model = await serve([ASK, "Very well."], **asking())
    (wait,) = (await client.run("Refund me.")).session.waits
    for fields in ({}, {"text": " "}, {"text": "7", "decline": True}, {"text": "7" * 65_537}):
        assert reason(await refusal(client.submit(answer(wait, **fields)))) == "INVALID_ARGUMENT"
    await client.submit(answer(wait, decline=True))
    assert reason(await refusal(client.submit(answer(wait, text="7")))) == "WAIT_NOT_PENDING"
    await ended(client)
    assert shown(model) == ["The user declined to answer."]


async def test_a_question_expires(serve):
    client, model = await serve([ASK, "Never mind."], **asking(question_timeout=0.05))
    await client.run("Refund me.")
    assert (await ended(client)).text == "Never mind."
    assert shown(model) == ["The user did not answer in time."]


@pytest.mark.parametrize(("text", "passes"), [("Order 7.", True), ("A lawsuit.", False)])
async def test_input_guards_judge_the_answer(serve, text, passes):
    client, model = await serve([ASK, "Done."], **asking(input_guards=[no_lawsuits]))
    (wait,) = (await client.run("Refund me.")).session.waits
    await client.submit(answer(wait, text=text))
    await ended(client)
    assert (text.encode() in model.requests[-1].raw) is passes


async def test_a_subagents_question_is_answered_at_its_parent(serve):
    script = [Call("helper", {"task": "Find out."}), ASK, "It is 8.", "Done."]
    agents = {"default": {"subagents": ["helper"]}, "helper": {"tools": ["ask_user"]}}
    client, model = await serve(script, agents=agents)
    (wait,) = (await client.run("Refund me.")).session.waits
    await client.submit(answer(wait, text="8"))
    await ended(client)
    assert model.requests[2].results[0].text == "8"


async def test_a_running_tool_asks_and_the_answer_must_fit_its_schema(serve):
    client, model = await serve([Call("form", {}), "Done."], **with_form())
    session = (await client.run("Go.")).session
    (wait,) = session.waits
    assert session.status == pb.SESSION_STATUS_WAITING and wait.question.call.name == "form"
    error = await refusal(client.submit(answer(wait, text='{"order": "x"}')))
    assert "does not fit the question's schema" in error.details()
    await client.submit(answer(wait, text='{"order": 7}'))
    await ended(client)
    assert shown(model) == ['WAIT_OUTCOME_SATISFIED {"order": 7}']


@pytest.mark.parametrize(
    ("sent", "outcome"), [(steer("Forget it."), "SUCCEEDED"), (command(cancel={}), "UNKNOWN")]
)
async def test_a_steer_or_a_cancel_withdraws_a_running_tools_question(serve, sent, outcome):
    client, _ = await serve([Call("form", {}), "Done."], **with_form())
    await client.run("Go.")
    await client.submit(sent)
    await ended(client)
    assert await outcomes(client) == [outcome] and not (await client.session()).waits


async def test_a_tool_cannot_ask_where_the_turn_may_not(serve):
    client, model = await serve([Call("form", {}), "Done."], **with_form())
    await client.run("Go.", options={"deny_tools": ["ask_user"]})
    assert shown(model) == ["WAIT_OUTCOME_WITHDRAWN "]


async def test_a_restart_withdraws_the_question_of_a_tool_that_it_cut(tmp_path):
    config = with_form() | {"store": str(tmp_path / "sojourn.db")}
    with ScriptedModel([Call("form", {}), "Done."]) as model:
        async with ScriptedServer(model, **config) as server, Client(server.address) as client:
            await client.run("Go.")
        async with ScriptedServer(model, **config) as server, Client(server.address) as client:
            await ended(client)
            assert await outcomes(client) == ["UNKNOWN"] and not (await client.session()).waits


async def test_a_tool_that_stops_waiting_withdraws_its_question_and_can_ask_another(serve):
    give_up = asyncio.Event()

    async def fickle(context: Context) -> str:
        first = asyncio.ensure_future(context.line.ask(pb.QuestionWait(text="First?")))
        await give_up.wait()
        first.cancel()
        return (await context.line.ask(pb.QuestionWait(text="Second?"))).answer

    config = with_tools(fickle, agent={"tools": ["fickle", "ask_user"]})
    client, model = await serve([Call("fickle", {}), "Done."], **config)
    await client.run("Go.")
    give_up.set()
    session = await client.until(lambda s: [w.question.text for w in s.waits] == ["Second?"])
    await client.submit(answer(session.waits[0], text="Yes."))
    await ended(client)
    assert shown(model) == ["Yes."]


@pytest.mark.parametrize(("word", "passes"), [("refund", True), ("lawsuit", False)])
async def test_the_guards_above_a_subagent_judge_its_answers_but_not_its_task(serve, word, passes):
    script = [Call("helper", {"task": "Is it a lawsuit?"}), ASK, "Found out.", "Done."]
    agents = {
        "default": {"subagents": ["helper"], "input_guards": [no_lawsuits]},
        "helper": {"tools": ["ask_user"]},
    }
    client, model = await serve(script, agents=agents)
    (wait,) = (await client.run("Help me.")).session.waits
    await client.submit(answer(wait, text=f"My {word}."))
    await ended(client)
    assert (f"My {word}.".encode() in model.requests[2].raw) is passes


@pytest.mark.parametrize(("word", "outcome"), [("fine", "SATISFIED"), ("l\\u0061wsuit", "DENIED")])
async def test_input_guards_judge_the_answer_to_a_running_tool(serve, word, outcome):
    client, model = await serve(
        [Call("form", {}), "Done."], **with_form(input_guards=[no_lawsuits])
    )
    (wait,) = (await client.run("Go.")).session.waits
    await client.submit(answer(wait, text=f'{{"order": 7, "note": "{word}"}}'))
    await ended(client)
    assert shown(model)[0].startswith(f"WAIT_OUTCOME_{outcome}")
