"""Front-end tools that the config declares, and the progress of the server's tools."""

import pytest

from sojourn_server.errors import StartupError
from sojourn_server.testing import Call
from tests.web.chat import Page, of_type, text_of, user
from tests.web.test_chat import with_users  # noqa: F401

pytestmark = pytest.mark.usefixtures("chat_shop")
PARAMETERS = {"type": "object", "properties": {"exact": {"type": "boolean"}}}
LOCATE = {"description": "Finds.", "parameters": PARAMETERS, "for_user": True, "timeout": "1h"}


async def test_an_end_users_page_runs_a_tool_of_the_config(with_users):  # noqa: F811
    agents = {"default": {"client_tools": {"locate": LOCATE, "audit": {}}}}
    script = [Call("locate", {"exact": True}), "Done.", Call("audit")]
    site = await with_users(script, agents=agents, tools={})
    (call,) = of_type(await site.ann.post(user("Where?")), "tool-input-available")
    assert (call["input"], call["providerExecuted"]) == ({"exact": True}, False)
    started = (await site.backend.events())[-1]
    assert started.tool_started.expire_time.seconds - started.time.seconds == 3600
    answer = {"state": "output-available", "output": "Oslo", "providerExecuted": False}
    assert text_of(await site.ann.post(*await site.ann.answered(**answer))) == "Done."
    assert site.server.model.requests[1].results[0].text == "Oslo"
    async with site.ann.open(user("Audit.", "m2")) as events:
        await events.until_waiting_for("staff")


async def test_a_sessions_own_tool_keeps_its_name(start):
    site = await start([Call("locate")], agents={"default": {"client_tools": {"locate": LOCATE}}})
    await site.grpc().CreateSession(session_id="s", agent={"client_tools": [{"name": "locate"}]})
    async with Page(site.web()).open(user("Where?")) as events:
        await events.until_waiting_for("staff")


@pytest.mark.parametrize(
    "tools",
    [{"a b": {}}, {"ask_user": {}}, {"recall": {}}, {"a": {"parameters": {"type": "string"}}}],
)
async def test_a_faulty_tool_refuses_the_config(start, tools):
    with pytest.raises(StartupError, match=r"agents\.default\.client_tools"):
        await start(agents={"default": {"tools": ["ask_user"], "client_tools": tools}})


@pytest.mark.parametrize("shown", [[], ["scan"]])
async def test_progress_reaches_both_protocols(with_users, shown):  # noqa: F811
    agents = {"default": {"tools": ["scan"], "show_tools": shown}}
    tools = {"scan": {"python": "chat_shop:scan"}}
    site = await with_users([Call("scan")], agents=agents, tools=tools)
    async with site.ann.open(user("Scan.")) as events:
        chunks = await events.until(lambda seen: of_type(seen, "data-progress"))
    (call,) = of_type(chunks, "tool-input-available")
    progress = {"toolCallId": call["toolCallId"], "done": 3, "total": 10}
    progress |= {"message": "Page 3"} if shown else {}
    assert chunks[-1] == {"type": "data-progress", "data": progress, "transient": True}
    site.ann.api = "/ag-ui/default"
    async with site.ann.open({"id": "x", "role": "system", "content": ""}) as events:
        chunks = await events.until(lambda seen: of_type(seen, "CUSTOM"))
    assert chunks[-1] == {"type": "CUSTOM", "name": "sojourn.progress", "value": progress}
    await site.ann.act("stop")
