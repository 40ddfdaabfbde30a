import re

import sojourn
from sojourn_server.testing import Call, ScriptedServer


def answer(request):
    if "Norway" in request.text:
        return '{"name": "Oslo", "population": 700000}'
    if "umbrella" in request.text and not request.results:
        return Call("weather", {"city": "Bergen"})
    if "Paint" in request.text and not request.results:
        return Call("ask_user", {"question": "Which colour?"})
    if "Export" in request.text and not request.results:
        return Call("export")
    if any("Outcome: succeeded" in result.text for result in request.results):
        return "Your orders are ready."
    return Call("refund") if "Refund" in request.text and not request.results else "Fine."


def test_the_manuals_examples_run(pytestconfig, capsys):
    def refund():
        return "refunded"

    config = {
        "agents": {"default": {"tools": ["refund", "export", "ask_user"]}},
        "tools": {
            "refund": {"python": refund, "review": "always"},
            "export": {"python": lambda: "exported", "background": True},
        },
        "workflows": {"announce": {"steps": {"a": {"participant": "default", "task": "Write."}}}},
    }
    manual = (pytestconfig.rootpath / "docs/sdk.md").read_text()
    first, *rest = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    with ScriptedServer(answer, config) as server, sojourn.Client(server.address) as client:
        exec(first.replace("127.0.0.1:50051", server.address), {})
        names = {"client": client, "session": client.session(), "__name__": "manual"}
        exec("\n".join(["import sojourn", *rest]), names)
    assert (names["city"].name, names["reply"].status) == ("Oslo", "completed")
    assert names["announcement"] == {"a": "Fine."}
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("refund {}", "Which colour?", "orders are ready"))
