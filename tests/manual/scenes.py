"""The scene of each block that `stage.py` runs. Keys are as in `catalog.py`."""

from tests.manual.pages import ROOT, blocks
from tests.manual.stage import Scene

SESSION = {"SESSION": "session.id"}
TALKED = "session.call('Hello.')"
SUPPORTED = "session = client.session(agent='support', metadata={'plan': 'audited'})\n" + TALKED
HAS_TOKEN = "token = 'the-shop-token'\nfetch = lambda name: token\n"
GOT_TOKEN = "assert session.wait().text == 'The token has 14 letters.'"
STORED = """
with ScriptedServer(store="sojourn.db") as own, sojourn.Client(own.address) as writer:
    writer.session().call("Hello.")
"""
(_BILLING,) = blocks("docs/workers.md", "python")
BILLING = f"Path('billing.py').write_text({_BILLING!r} + 'def invoice(): ...\\ndef pool(): yield')"
WORKER = {
    "before": BILLING,
    "config": {
        "agents": {"default": {"tools": ["billing"]}},
        "workers": {"billing": {}},
        "tools": {},
    },
    "during": """
terminal.read(lambda text: terminal.status is not None or "billing" in text)
assert "Refunded 240 of order 7" in session.call("Use refund.").text
""",
}
# The recipe's server asks the script, in place of its vendor.
VENDOR = Scene(
    before="""
url = scripted.model.provider("openai-chat")["base_url"]
roots = dict.fromkeys(["openai", "gemini", "openrouter", "ollama"], url)
roots["anthropic"] = scripted.model.provider("anthropic")["base_url"]
sections = [f'providers.{n} = {{vendor = "{n}", base_url = "{u}"}}' for n, u in roots.items()]
Path("sojourn.toml").write_text("\\n".join(['listen = "127.0.0.1:0"', *sections]))
""",
    during="""
ready = terminal.read(lambda text: terminal.status is not None or "listening" in text)
with sojourn.Client(ready.split()[-1]) as own:
    assert own.session().call("Hello.").text == "Fine."
""",
)


def prints(text, **scene):
    return Scene(after=f"assert {text!r} in printed, printed", **scene)


def workflow_with(sections, step, after):
    """Runs a workflow of one step on a server of its own, whose config names the block's code."""
    return Scene(
        after=f"""
step = {{"participant": "default", "task": "Write.", **{step}}}
class Tracker:
    async def open_tickets(self): return ["T-1"]
config = {{**{sections}, "workflows": {{"w": {{"steps": {{"a": step}}}}}}}}
own = stack.enter_context(ScriptedServer(["It is far too long.", "T-1 done."], config))
with sojourn.Client(own.address) as caller:
    assert caller.start_workflow("w", {{"item": "tea"}}).wait() == {{"a": "T-1 done."}}
first, second = (request.raw.decode() for request in own.model.requests)
assert {after}
"""
    )


SCENES = {
    ("README.md", "sh", "grpcurl"): prints('"text": "Fine."'),
    ("docs/cli.md", "sh", "git diff"): Scene(
        before="Path('photo.png').write_bytes(b'\\x89PNG\\r\\n\\x1a\\n')",
        fill={"git diff": "'echo +a line'"},
        after="assert printed.count('Fine.') == 3 and client.session('ticket-7').turns()",
    ),
    ("docs/cli.md", "sh", "sojourn worker"): Scene(**WORKER),
    ("docs/cli.md", "sh", "loops start"): Scene(after="assert len(printed.splitlines()) >= 3"),
    ("docs/cli.md", "sh", "workflows run"): Scene(
        before="(done := client.start_workflow('report', {})).wait()",
        fill={"ID": "done.id"},
        after="assert 'Fine.' in Path('announcement.json').read_text()",
    ),
    ("docs/context.md", "py", "model_request"): prints("scripted:model True {", before=TALKED),
    ("docs/erasure.md", "py", "client.erase"): Scene(
        before="""
client.session("hers", owner="ada").call("Hello.")
client.session(metadata={"customer": "1042"}).call("Hello.")
""",
        after="assert 'hers' in printed and [s.id for s in client.list_sessions()] == ['hers']",
    ),
    ("docs/erasure.md", "py", "redact"): Scene(
        before="session.call('My password is hunter2')",
        after="assert 'chat-1' in printed and not list(session.search('hunter2'))",
    ),
    ("docs/inspector.md", "sh", "sojourn ui"): Scene(
        fill={"HOST:PORT": "scripted.address"},
        during="assert 'is at http' in terminal.read(lambda t: terminal.status or 'Ctrl-C' in t)",
    ),
    ("docs/loops.md", "sh", "--every"): prints("Is the deployment healthy?"),
    ("docs/loops.md", "sh", "--workflow"): Scene(),
    ("docs/loops.md", "sh", "loops signal"): Scene(
        before="session.start_loop('Look.', on_signal='deployed', unlimited=True)", fill=SESSION
    ),
    ("docs/many-users.md", "sh", "main.py"): prints(
        "user-1 has ordered a kettle.", fill={"examples/": repr(f"{ROOT}/examples/")}
    ),
    ("docs/mcp.md", "python", "# signin.py"): Scene(
        after="""
assert calendar(SimpleNamespace(secrets={"calendar_token": "t"})) == {"Authorization": "Bearer t"}
"""
    ),
    ("docs/operations.md", "python", "watch_sessions"): Scene(
        before="""
session.call("Use refund.")
address, saved_cursor, told = scripted.address, "", []
async def notify_reviewers(id, waits):
    told.extend(wait.review.call.name for wait in waits)
""",
        # The feed never ends, so the block is given a client and a way out.
        fill={
            "async for": "'client = sojourn.AsyncClient(address)\\nasync for'",
            "batch.cursor": "'batch.cursor\\n    if told: break\\nawait client.close()'",
        },
        after="assert told == ['refund'] and saved_cursor",
    ),
    ("docs/operations.md", "sh", "store backup"): Scene(
        before=STORED, fill={"/backups/": "''"}, after="assert Path('monday.db').exists()"
    ),
    ("docs/operations.md", "sh", "store restore"): Scene(
        before=STORED + "Path('monday.db').write_bytes(Path('sojourn.db').read_bytes())",
        fill={"/backups/": "''"},
        after="assert Path('sojourn.db.replaced-1').exists()",
    ),
    ("docs/providers.md", "sh", "sojourn serve"): VENDOR,
    ("docs/providers.md", "python", "# vault.py"): Scene(
        after="""
Path("keys").mkdir()
Path("keys/default").write_text("the-tenants-key")
own = stack.enter_context(ScriptedServer(providers={"scripted": {"api_key": key}}))
stack.enter_context(sojourn.Client(own.address)).session().call("Hello.")
assert own.model.requests[0].headers["authorization"] == "Bearer the-tenants-key"
"""
    ),
    ("docs/replay.md", "sh", "sessions export"): Scene(
        before=f"""
{TALKED}
url = scripted.model.provider("openai-chat")["base_url"]
config = f'providers.scripted.base_url = "{{url}}"\\nagents.default.model = "scripted:model"'
Path("sojourn.toml").write_text(config)
""",
        fill={"HOST:PORT": "scripted.address"},
        after="assert printed.count('Turns: 1 the same') == 2, printed",
    ),
    ("docs/replay.md", "sh", "--worker"): Scene(
        before=f"""
{TALKED}
session.export("chat.sojourn")
url = scripted.model.provider("openai-chat")["base_url"]
agent = 'agents.default = {{model = "scripted:model", tools = ["shop"]}}'
provider = f'providers.scripted.base_url = "{{url}}"'
Path("sojourn.toml").write_text("\\n".join([provider, agent, "[workers.shop]"]))
Path("shop.py").write_text("def refund(): ...\\ndef look(): ...")
Path("tools.json").write_text('[{{"name": "refund"}}]')
""",
        after="assert printed.count('Turns: 1 the same') == 2, printed",
    ),
    ("docs/restrictions.md", "py", "client.session("): Scene(
        after=f"{TALKED}\nassert 'refund' not in scripted.model.requests[0].raw.decode()"
    ),
    ("docs/restrictions.md", "py", "lift_restrictions"): Scene(
        before=SUPPORTED, after="assert session.info().agent.name == 'billing'"
    ),
    ("docs/sdk.md", "py", "reply.waits"): Scene(before=HAS_TOKEN, after=GOT_TOKEN),
    ("docs/sdk.md", "py", "session.outcome()"): Scene(
        config={
            "agents": {"default": {"tools": ["refund"]}},
            "tools": {
                "refund": {
                    "python": lambda order, amount: "Refunded.",
                    "secrets": ["shop_token"],
                    "background": True,
                }
            },
        },
        before=HAS_TOKEN + "session.call('Use refund.')",
        after="assert 'Refunded.' in printed, printed",
    ),
    ("docs/sessions.md", "sh", "--set-agent"): Scene(
        before=SUPPORTED, after="assert session.info().agent.name == 'helpdesk'"
    ),
    ("docs/sessions.md", "sh", "--unpin"): Scene(before=SUPPORTED),
    ("docs/sessions.md", "sh", "--reset instructions"): Scene(
        before=f"{SUPPORTED}\nsession.update(instructions='Mine.')",
        after="assert session.info().agent.instructions == ''",
    ),
    ("docs/tools.md", "python", "# pools.py"): Scene(
        after="async for _ in database(): await db.execute('select 1')"
    ),
    ("docs/tools.md", "python", "# account.py"): Scene(
        fill={"https://shop.example/orders": "'data:,a kettle'"},
        after="""
assert my_orders(SimpleNamespace(secrets={"shop_token": "t"})) == "a kettle"
""",
    ),
    ("docs/tools.md", "py", "secrets="): Scene(before=HAS_TOKEN, after=GOT_TOKEN),
    ("docs/tools.md", "sh", "reviews deny"): Scene(
        before="""
waits = {id: client.session(id, agent="default").call("Use refund.").waits[0] for id in "abc"}
""",
        fill={
            "approve SESSION": "'approve a'",
            "deny SESSION": "'deny b'",
            "SESSION WAIT": "'c ' + waits['c'].id",
        },
        after="""
approved, denied, edited = (client.session(id).wait().text for id in "abc")
assert approved == "Refunded 240." and "replacement" in denied and "Refunded 50." in edited
""",
    ),
    ("docs/tools.md", "sh", "--secret"): Scene(
        config={
            "agents": {"default": {"tools": ["refund"]}},
            "tools": {
                "refund": {
                    "python": lambda order, amount: "Refunded.",
                    "secrets": ["shop_token"],
                    "review": "always",
                }
            },
        },
        before="session.call('Use refund.')",
        fill=SESSION | {"...": "'the-shop-token'"},
        after="assert session.wait().text == 'Refunded.'",
    ),
    ("docs/tools.md", "sh", "grpcurl"): Scene(
        after="assert client.session('s').wait().text == 'Fine.'"
    ),
    ("docs/usage.md", "sh", "sojourn usage"): prints("calls", before=TALKED),
    ("docs/usage.md", "python", "client.usage"): prints(
        "ada 1 unknown",
        before="client.session(owner='ada').call('Hello.')",
        fill={"2026, 3, 1": "'2020, 3, 1'"},
    ),
    ("docs/users.md", "py", "set_owner"): Scene(
        before="for id in 'chat-7', 'template': client.session(id, agent='default').call('Hello.')",
        after="assert hers.info().owner == client.session('chat-7').info().owner == 'ann'",
    ),
    ("docs/workers.md", "sh", "sojourn worker"): Scene(**WORKER),
    ("docs/workers.md", "python", "# billing.py"): Scene(
        after="""
assert refund(7, 5, SimpleNamespace(idempotency_key="k")) == "Refunded 5 of order 7, as k."
"""
    ),
    ("docs/workers.md", "py", "sojourn.Worker"): Scene(
        program="import logging, sojourn\nfrom billing import refund\n"
        "logging.basicConfig(level='INFO')\nTOKEN = None",
        **WORKER,
    ),
    ("docs/workflows.md", "python", "start_workflow"): prints("Fine."),
    ("docs/workflows.md", "python", "def short"): workflow_with(
        "{'checks': {'c': {'python': lambda answer: short(answer, 2)}},"
        " 'evidence': {'e': {'python': price}}}",
        {"checks": ["c"], "inputs": {"price": "evidence.e"}},
        "'Use 2 words at most.' in second",
    ),
    ("docs/workflows.md", "python", "NamesEveryOpenTicket"): workflow_with(
        "{'checks': {'c': {'python': NamesEveryOpenTicket(Tracker())}}}",
        {"checks": ["c"]},
        "'Say what became of T-1.' in second",
    ),
    ("docs/workflows.md", "python", "providers.bind"): Scene(
        config={"checks": {"spelling": {"bind_later": True}}},
        before="server, checker = scripted.server, lambda answer: None",
    ),
    ("docs/workflows.md", "sh", "workflows retry"): Scene(
        config={"workflows": {"w": {"steps": {"a": {"command": ["cat", "mended"]}}}}},
        before="""
with pytest.raises(sojourn.SojournError):
    (failed := client.start_workflow("w", {})).wait()
Path("mended").write_text("It works.")
""",
        fill={"ID": "failed.id"},
        after="assert 'It works.' in printed, printed",
    ),
}
