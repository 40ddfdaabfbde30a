"""The HTTP port's three protocols, each driven by its official npm client."""

import asyncio
import json
from pathlib import Path
from subprocess import PIPE

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from sojourn_server.api.service import SERVICE
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.harness import PATIENCE, Client, ServerProcess, lasting_port, model_config
from tests.web.chat import AGENT, ASK, LOCATE, REFUND, TOOLS
from tests.web.conftest import chat_shop, start  # noqa: F401

pytestmark = pytest.mark.usefixtures("chat_shop")
versions = pytest.mark.parametrize("version", [6, 7])
CONFIG = {"agents": {"default": AGENT}, "tools": TOOLS}


class Page:
    def __init__(self, process):
        self._process = process

    async def __call__(self, code):
        """A client's warning, as of a field that it strips, fails the test."""
        self._process.stdin.write(json.dumps(code).encode() + b"\n")
        line = await asyncio.wait_for(self._process.stdout.readline(), 3 * PATIENCE)
        answer = json.loads(line)
        assert "error" not in answer, answer["error"]
        assert not answer["warnings"]
        return answer.get("value")

    async def use_chat(self, address, version=6, *, loaded=False, **options):
        api, query = f"http://{address}/ai-sdk/default", "?sdk=7" if version == 7 else ""
        history = f"(await (await fetch('{api}/s/messages')).json())" if loaded else "{}"
        given = f"{{...{json.dumps(options)}, ...{history}}}"
        await self(
            f"globalThis.chat = await useChat({version}, '{api}{query}', 's', {{}}, {given})"
        )

    async def parts(self):
        """Of each message, with a text as itself and a call as its name and state."""
        return [
            [
                part.get("text") or f"{part['type']} {part.get('state', '')}".strip()
                for part in message["parts"]
                if part["type"] != "step-start"
            ]
            for message in await self("return chat.validated()")
        ]

    async def ag_ui(self, address):
        await self(f"globalThis.agent = agUi('http://{address}/ag-ui/default', 's')")

    async def say(self, text, message_id, parameters="{}"):
        await self(f"agent.addMessage({{id: '{message_id}', role: 'user', content: '{text}'}})")
        return await self(f"return agent.run_({parameters})")

    async def said(self):
        return [
            (each["role"], each.get("content") or each["toolCalls"][0]["function"]["name"])
            for each in await self("return agent.messages")
            if each.get("content") or each.get("toolCalls")
        ]


@pytest.fixture
async def page():
    script = Path(__file__).with_name("web") / "page.mjs"
    process = await asyncio.create_subprocess_exec("node", script, stdin=PIPE, stdout=PIPE)
    yield Page(process)
    process.kill()
    await process.communicate()


@pytest.fixture
async def crashing(tmp_path):
    """A server whose first reply stops half-way, and whose second try gives another."""
    first = Reply(["Half of ", Gate(), "it."], reasoning="Hm.")
    with ScriptedModel([first, Reply("All of it.")]) as model:
        address = f"127.0.0.1:{lasting_port()}"
        server = ServerProcess(tmp_path, f'http = "{address}"\n{model_config(model)}')
        server.address, server.http = f"127.0.0.1:{lasting_port()}", address
        await asyncio.to_thread(server.start)
        yield server
        server.kill()


async def restart(server):
    server.kill()
    await asyncio.to_thread(server.start)


@versions
async def test_use_chat_approves_answers_runs_a_tool_and_edits(start, page, version):  # noqa: F811
    first = Reply("Checking.", reasoning="Hm.", calls=[REFUND])
    script = [first, ASK, Call("locate"), "Done.", "Edited.", "Again."]
    site = await start(script, **CONFIG)
    await page.use_chat(site.address, version, body={"tools": [LOCATE]})
    last = "chat.lastMessage.parts.at(-1)"
    await page("await chat.sendMessage({text: 'Refund it.'})")
    await page(f"chat.addToolApprovalResponse({{id: {last}.approval.id, approved: true}})")
    for count, output in enumerate(["'Yes'", "{city: 'Oslo'}"], 2):
        await page(f"await until(() => chat.finishes.length == {count})")
        await page(f"chat.addToolOutput({{toolCallId: {last}.toolCallId, output: {output}}})")
    await page("await until(() => chat.finishes.length == 4)")
    calls = [f"tool-{name} output-available" for name in ("refund", "ask_user", "locate")]
    whole = [["Refund it."], ["Hm.", "Checking.", *calls, "Done."]]
    assert await page.parts() == whole
    assert await page("return chat.finishes") == ["tool-calls"] * 3 + ["stop"]
    assert await page("return chat.ran.map(call => call.toolName)") == ["ask_user", "locate"]
    told = [each.text for each in site.server.model.requests[3].messages if each.role == "tool"]
    assert told == ["Refunded 7.", "Yes", '{"city":"Oslo"}']

    await page.use_chat(site.address, version, loaded=True)
    await page("await chat.resumeStream()")
    assert await page.parts() == whole
    assert await page("return [chat.ran, chat.finishes]") == [[], ["stop"]]
    await page("await chat.sendMessage({text: 'Keep it.', messageId: chat.messages[0].id})")
    assert await page.parts() == [["Keep it."], ["Edited."]]
    await page("await chat.regenerate()")
    assert await page.parts() == [["Keep it."], ["Again."]]
    assert [each.text for each in site.server.model.requests[5].messages][-1].endswith("Keep it.")


@versions
async def test_use_chat_shows_no_text_twice_when_a_reply_begins_again(start, page, version):  # noqa: F811
    site = await start([Reply(["Half of ", gate := Gate()], drop=True), "All of it."])
    await page.use_chat(site.address, version)
    await page("globalThis.sent = chat.sendMessage({text: 'Hi'})")
    await page("await until(() => chat.lastMessage?.parts.at(-1)?.text == 'Half of ')")
    gate.open()
    await page("await sent")
    if version == 6:
        assert (await page("return chat.error.message")).startswith("REPLY_RESTARTED")
        await page("await chat.resumeStream()")
    assert await page.parts() == [["Hi"], ["All of it."]]
    assert await page("return [chat.status, chat.finishes.at(-1)]") == ["ready", "stop"]


@versions
async def test_use_chat_loses_no_message_and_repeats_no_regeneration(start, page, version):  # noqa: F811
    site = await start(["One.", "Two.", "Three.", "Four.", "Five."])
    await page.use_chat(site.address, version)
    await page("globalThis.online = fetch; fetch = () => Promise.reject(new TypeError('offline'))")
    await page("await chat.sendMessage({text: 'A'})")
    # From now on the network delivers every request twice.
    await page("fetch = async (...all) => (await (await online(...all)).text(), online(...all))")
    await page("await chat.sendMessage({text: 'B'})")
    await page("await chat.regenerate({messageId: chat.lastMessage.id})")
    await page("await chat.regenerate({body: {requestId: 'r'}})")
    assert await page.parts() == [["A"], ["B"], ["Four."]]
    await page("globalThis.stale = chat")
    await page.use_chat(site.address, version, loaded=True)
    await page("await chat.sendMessage({text: 'C', messageId: chat.messages[2].id})")
    refusal = await page("await stale.regenerate(); return stale.error.message")
    assert refusal.startswith("TURN_REWOUND")
    await page.use_chat(site.address, version, loaded=True)
    assert await page.parts() == [["A"], ["One."], ["C"], ["Five."]]


@versions
async def test_both_clients_are_told_a_tools_progress(start, page, version):  # noqa: F811
    tools = {"scan": {"python": "chat_shop:scan"}}
    site = await start([Call("scan")], agents={"default": {"tools": ["scan"]}}, tools=tools)
    await page.use_chat(site.address, version)
    await page.ag_ui(site.address)
    await page("globalThis.sent = chat.sendMessage({text: 'Scan.'})")
    first = await page("await until(() => chat.data.length); return chat.data[0].data")
    await page("globalThis.run = agent.run_()")
    await page("await until(() => agent.events.at(-1)?.name == 'sojourn.progress')")
    assert await page("return agent.events.at(-1).value") == first
    assert (first["message"], first["done"], first["total"]) == ("Page 3", 3, 10)
    async with site.web().http.post("/ai-sdk/default/s/stop", json={}):
        assert (await page("await sent; return run"))["outcome"] == {"type": "cancelled"}
    assert await page.parts() == [["Scan."], ["tool-scan output-error"]]


async def test_use_chat_gets_the_whole_reply_after_a_kill(crashing, page):
    await page.use_chat(crashing.http)
    await page("globalThis.sent = chat.sendMessage({text: 'Hi'})")
    await page("await until(() => chat.lastMessage?.parts.at(-1)?.text == 'Half of ')")
    await restart(crashing)
    assert await page("await sent; return chat.status") == "error"
    async with Client(crashing.address) as client:
        await client.until(lambda session: session.HasField("last_result"))
    await page("await chat.resumeStream()")
    assert await page.parts() == [["Hi"], ["All of it."]]
    assert await page("return [chat.status, chat.finishes.at(-1)]") == ["ready", "stop"]


async def test_ag_ui_approves_answers_runs_a_tool_and_edits(start, page):  # noqa: F811
    first = Reply("Checking.", reasoning="Hm.", calls=[REFUND])
    script = [first, ASK, Call("locate"), "Done.", "Edited.", "Again.", Reply(finish="refused")]
    site = await start(script, **CONFIG)
    await page.ag_ui(site.address)
    assert (await page("return agent.run_()"))["type"] == "RUN_FINISHED"
    end = await page.say("Refund it.", "m1", json.dumps({"runId": "r1", "tools": [LOCATE]}))
    assert (end["threadId"], end["runId"]) == ("s", "r1")
    for reason, payload in ("tool_call", {"approved": True}), ("input_required", "Yes"):
        (interrupt,) = end["outcome"]["interrupts"]
        assert interrupt["reason"] == reason
        entry = {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}
        end = await page(f"return agent.run_({json.dumps({'resume': [entry]})})")
    (call_id,) = end["outcome"]["pendingToolCallIds"]
    await page(
        f"agent.addMessage({{id: 't', role: 'tool', toolCallId: '{call_id}', content: 'Oslo'}})"
    )
    assert (await page("return agent.run_()"))["outcome"] == {"type": "success"}
    whole = [
        ("user", "Refund it."),
        ("reasoning", "Hm."),
        ("assistant", "Checking."),
        ("tool", "Refunded 7."),
        ("assistant", "ask_user"),
        ("tool", "Yes"),
        ("assistant", "locate"),
        ("tool", "Oslo"),
        ("assistant", "Done."),
    ]
    assert await page.said() == whole
    assert await page("return new Set(agent.messages.map(each => each.id)).size") == len(whole)

    await page.ag_ui(site.address)
    await page("await agent.run_()")
    assert await page.said() == whole
    await page("agent.setMessages([])")
    await page.say("Keep it.", "m1")
    assert await page.said() == [("user", "Keep it."), ("assistant", "Edited.")]
    await page("agent.setMessages(agent.messages.slice(0, 1))")
    await page("await agent.run_({forwardedProps: {regenerate: true}})")
    assert await page.said() == [("user", "Keep it."), ("assistant", "Again.")]
    end = await page.say("And now?", "m2")
    assert (end["type"], end["code"]) == ("RUN_ERROR", "REFUSED")


async def test_ag_ui_takes_back_a_reply_that_begins_again(start, page, monkeypatch):  # noqa: F811
    monkeypatch.setattr("sojourn_server.transports.http.chat.endpoint.KEEP_ALIVE", 0.01)
    first = Reply(["Half of ", gate := Gate()], reasoning="Hm.", drop=True)
    site = await start(["One.", first, Reply("All of it.", reasoning="So.")])
    await page.ag_ui(site.address)
    await page.say("First", "m1")
    await page("agent.addMessage({id: 'm2', role: 'user', content: 'Hi'})")
    await page("globalThis.run = agent.run_()")
    await page("await until(() => agent.messages.at(-1).content == 'Half of ')")
    gate.open()
    assert (await page("return run"))["outcome"] == {"type": "success"}
    second = [("user", "Hi"), ("reasoning", "So."), ("assistant", "All of it.")]
    assert await page.said() == [("user", "First"), ("assistant", "One."), *second]


async def test_ag_ui_gets_the_whole_reply_after_a_kill(crashing, page):
    await page.ag_ui(crashing.http)
    await page("agent.addMessage({id: 'm1', role: 'user', content: 'Hi'})")
    await page("globalThis.run = agent.run_()")
    await page("await until(() => agent.messages.at(-1).content == 'Half of ')")
    await restart(crashing)
    assert "threw" in await page("return run")
    assert (await page("return agent.run_()"))["outcome"] == {"type": "success"}
    assert await page.said() == [("user", "Hi"), ("assistant", "All of it.")]


def schema():
    files = {}

    def add(file):
        for each in file.dependencies:
            add(each)
        files[file.name] = file.serialized_pb

    add(SERVICE.file)
    found = FileDescriptorSet()
    for data in files.values():
        found.file.add().ParseFromString(data)
    for file in found.file:
        name_for_json(file.message_type)
    return found.SerializeToString().hex()


def name_for_json(messages):
    """Python's descriptors leave out the names that it can derive."""
    for message in messages:
        name_for_json(message.nested_type)
        for field in message.field:
            first, *others = field.name.split("_")
            field.json_name = first + "".join(word.capitalize() for word in others)


WATCH = """
    globalThis.watch = async () => {
        for await (const {updates} of api.watchSession({sessionId: 's', afterSeq: seen.cursor}))
            for (const {kind: {case: kind, value}} of updates) {
                if (kind == 'delta') seen.text = (value.restart ? '' : seen.text) + value.text;
                if (kind == 'event') seen.seqs.push(seen.cursor = value.seq);
                if (value.kind?.case == 'assistantMessage') seen.text = value.kind.value.text;
                if (value.kind?.case == 'turnFinished') return 'finished';
                notify();
            }
    };
    globalThis.seen = {cursor: 0n, seqs: [], text: ''};
    const command = {id: 'c', kind: {case: 'send', value: {input: {text: 'Hi'}}}};
    globalThis.send = () => api.submit({sessionId: 's', command});
"""


async def test_connect_goes_on_from_its_cursor_after_a_kill(crashing, page):
    connect = f"connect('http://{crashing.http}', '{schema()}', BINARY)"
    await page(f"globalThis.api = {connect.replace('BINARY', 'false')}; {WATCH}")
    assert await page("return send().catch(error => error.code)") == 5
    await page("await api.createSession({sessionId: 's'}); await send()")
    await page("globalThis.watching = watch().catch(error => error.name)")
    await page("await until(() => seen.text == 'Half of ')")
    await restart(crashing)
    assert await page("return watching") == "ConnectError"
    await page(f"globalThis.api = {connect.replace('BINARY', 'true')}")
    assert await page("return (await send()).ack.duplicate")
    assert await page("return watch()") == "finished"
    seen = await page("return seen")
    assert seen["text"] == "All of it."
    assert seen["seqs"] == list(range(1, seen["cursor"] + 1))
