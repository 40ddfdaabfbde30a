"""Sessions in many states, and the model that takes them there."""

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.compatibility.stories import FOREVER, LOCATE, QUESTION, REFUND, REPAY
from tests.harness import command, send

_CUES = {
    "Refund.": REFUND,
    "Repay me.": REPAY,
    "A shirt.": QUESTION,
    "Where am I?": Call("locate"),
    "Have it refunded.": Call("clerk", {"task": "Refund."}),
    "Find me.": Call("clerk", {"task": "Where am I?"}),
    "Your opinion?": "It is doubtful.",
}


def script(request):
    text = request.text.rpartition("\n\n")[2]
    if text == "Tell a story." or '"hold"' in text:
        return Reply(["Once upon ", Gate()])
    return "Fine." if request.results else _CUES.get(text, "Fine.")


def _after(*commands, agent="default", rests=True):
    async def build(client, session_id):
        spec = {"name": agent, "client_tools": [LOCATE]}
        await client.CreateSession(session_id=session_id, agent=spec)
        for each in commands:
            await client.submit(each, session_id)
        if rests:
            await client.until(lambda s: s.status != pb.SESSION_STATUS_RUNNING, session_id)

    return build


def _workflow(version, reached):
    async def build(client, session_id):
        input_json = f'{{"version": "{version}"}}'
        await client.StartWorkflow(name="announce", session_id=session_id, input_json=input_json)
        await client.until(reached, session_id)

    return build


_PICTURE = {"text": "Look.", "attachments": [{"media_type": "image/png", "data": b"\x89PNG"}]}
_HOURLY = command(start_loop={"spec": FOREVER | {"every": {"seconds": 3600}}})
_PLANNED = command(start_loop={"spec": FOREVER | {"planner": "patient", "signal_key": "deployed"}})

STATES = {
    "new": _after(),
    "finished": _after(command(send={"input": _PICTURE}), command(anchor={"label": "kind"})),
    "replying": _after(send("Tell a story."), send("And then?"), rests=False),
    "paused": _after(command(pause={}), send("Hello.")),
    "review": _after(send("Refund.")),
    "client_tool": _after(send("Where am I?")),
    "background_review": _after(send("Repay me."), agent="busy"),
    "question": _after(send("A shirt."), agent="curious"),
    "held_reply": _after(send("Your opinion?"), agent="guarded"),
    "child_review": _after(send("Have it refunded."), agent="lead"),
    "child_tool": _after(send("Find me."), agent="lead"),
    "loops": _after(_HOURLY, _PLANNED),
    "paused_loop": _after(_HOURLY, command(pause_loop={"loop": 1})),
    "workflow_running": _workflow("hold", lambda session: session.child_session_ids),
    "workflow_waiting": _workflow("2.4", lambda session: session.waits),
}
