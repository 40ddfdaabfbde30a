"""The chat engine of `examples/web`, with the AI SDK that it is built on."""

import pytest

from sojourn_server.testing import Call, Gate, Reply
from tests.manual.pages import ROOT
from tests.polyglot.check_web import page  # noqa: F401
from tests.web.chat import ASK, Page, queued_behind
from tests.web.conftest import start  # noqa: F401

AGENTS = {"default": {"tools": ["ask_user"], "client_tools": {"locate": {"for_user": True}}}}


@pytest.fixture
def open_chat(page):  # noqa: F811
    async def open_chat(site):
        await page(f"""
            const {{ Chat }} = await import('{(ROOT / "examples/web/chat.js").as_uri()}');
            globalThis.chat = await Chat.open({{
                api: 'http://{site.address}/ai-sdk/default',
                id: 's',
                token: () => 'none',
                tools: {{ locate: () => 'Oslo' }},
                draw: notify,
            }});
            chat.validated = () => chat.messages;
            await chat.resumeStream();
        """)
        return page

    return open_chat


async def test_a_reply_is_answered_while_a_message_is_queued_behind_it(start, open_chat):  # noqa: F811
    script = [Reply(["Hm", gate := Gate()], calls=[ASK]), Call("locate"), "Done.", "Two."]
    site = await start(script, agents=AGENTS)
    other = Page(site.web())
    async with queued_behind(other, gate) as second:
        await second.until_waiting_for("earlier-answer")
    tab = await open_chat(site)
    assert await tab.parts() == [["A"], ["Hm", "tool-ask_user input-available"], ["B"]]
    call_id = "chat.messages[1].parts.at(-1).toolCallId"
    await tab(f"chat.addToolOutput({{toolCallId: {call_id}, output: 'Yes'}})")
    await tab("await until(() => chat.messages[3]?.metadata.status == 'completed')")
    calls = [f"tool-{name} output-available" for name in ("ask_user", "locate")]
    assert await tab.parts() == [["A"], ["Hm", *calls, "Done."], ["B"], ["Two."]]


async def test_a_stop_does_not_overtake_its_message(start, open_chat):  # noqa: F811
    tab = await open_chat(await start([Reply(["One ", Gate()])]))
    await tab("""
        const online = fetch, slow = new Promise((go) => (globalThis.go = go));
        fetch = async (url, init) => (url.endsWith('/default') && await slow, online(url, init));
        const sent = chat.sendMessage({text: 'A'});
        await until(() => chat.status == 'submitted');
        const stopped = chat.cancel();
        await online(chat.transport.api + '/s/messages');
        go();
        await Promise.all([stopped, sent]);
    """)
    assert await tab("return chat.lastMessage.metadata.status") == "cancelled"


async def test_a_message_that_is_too_large_holds_up_no_other(start, open_chat):  # noqa: F811
    tab = await open_chat(await start(["One."]))
    await tab("await chat.sendMessage({text: 'x'.repeat(2 ** 24)})")
    assert (await tab("return chat.error.message")).startswith("TOO_LARGE")
    await tab("await chat.sendMessage({text: 'A'})")
    assert await tab.parts() == [["A"], ["One."]]
