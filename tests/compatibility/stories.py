"""Sessions that between them write every kind of event. Each story has the session of its name."""

from unittest import mock

from sojourn import v1 as pb
from sojourn_server.core.session import spec
from sojourn_server.core.turn import progress, turns
from sojourn_server.testing import Call, Gate, Reply
from tests.compatibility.agents import PICTURE
from tests.compatibility.reading import joined, plain
from tests.harness import command
from tests.models.support import chunk, sse
from tests.workers.support import RawWorker

REFUND = Call("refund", {"amount": 2**53 + 1})
REPAY, PAY = Call("repay", {"amount": 70}), Call("pay", {"amount": 70})
QUESTION = Call("ask_user", {"question": "Which size?", "choices": ["small", "large"]})
REFUSAL = Reply(status=400, error="that is not allowed")
LOCATE = {"name": "locate", "parameters_json": '{"type": "object"}'}
FOREVER = {"input": {"text": "Check."}, "limits": {"unlimited": True}}


class Story:
    """Drives one session, and notes each command with its ack."""

    def __init__(self, client, model, session_id, commands):
        self.client, self.model, self.id, self.commands = client, model, session_id, commands

    async def create(self, agent="default", **fields):
        await self.client.CreateSession(session_id=self.id, agent={"name": agent}, **fields)

    async def submit(self, *replies, **kind):
        self.model.add(*replies)
        sent = command(f"command-{len(self.commands)}", **kind)
        ack = await self.client.submit(sent, self.id)
        self.commands.append({"session": self.id, "command": plain(sent), "ack": plain(ack)})

    async def settled(self):
        return await self.client.until(lambda s: s.status != pb.SESSION_STATUS_RUNNING, self.id)

    async def do(self, *replies, **kind):
        await self.submit(*replies, **kind)
        return await self.settled()

    async def say(self, text, *replies, **fields):
        return await self.do(*replies, send={"input": {"text": text}, **fields})

    async def hold(self, text):
        """Starts a turn whose reply stops half-way."""
        gate = Gate()
        await self.submit(Reply(["Once upon ", gate]), send={"input": {"text": text}})
        await gate.reached

    async def answer(self, kind, *replies, **fields):
        (wait,) = (await self.settled()).waits
        await self.do(*replies, **{kind: {"wait_id": wait.id, **fields}})

    async def approve(self, *replies):
        await self.answer("review", *replies, decision=pb.DECISION_APPROVE, reviewer="reviewer")


async def conversation(story):
    await story.create(metadata={"topic": "naïve ☂"})
    picture = {"media_type": "image/png", "data": PICTURE[::-1]}
    reply = Reply("A gradient.", reasoning="It goes from light to dark.")
    await story.do(reply, send={"input": {"text": "这是什么?", "attachments": [picture]}})
    await story.do(cancel={})
    await story.hold("Tell a story.")
    await story.do("The end.", steer={"input": {"text": "Shorter."}})
    await story.hold("Another.")
    await story.do(cancel={})
    await story.say("Something that the provider refuses.", REFUSAL)
    await story.say("Count.", "three", "3", options={"output_schema_json": '{"type": "integer"}'})
    await story.do(update_agent={"agent": {"instructions": "Be kind."}})
    await story.do(anchor={"label": "kind"})
    await story.do(annotate={"values": {"title": "A gradient ☂"}, "remove": ["draft"]})
    await story.do(feedback={"turn": 1, "rating": pb.RATING_BAD, "comment": "Too short."})
    await story.do(set_owner={"owner": "ann"})
    # This server has no tokens, and so no end users.
    with mock.patch.object(turns, "queue_turn", _as_an_end_users):
        await story.hold("Tell me another.")
    await story.submit(
        steer={"input": {"text": "Go on."}, "after_step": True}, secrets={"key": "a stand-in"}
    )
    await story.do(cancel={})


def _as_an_end_users(draft, queued, queue=turns.queue_turn):
    queued.by_user = True
    queue(draft, queued)


async def context(story):
    await story.create()
    for _ in range(3):
        await story.say("Go on. " * 50, "And so on. " * 50)
    await story.do(Reply(status=401), compact={})
    await story.do("They went on.", compact={})
    await story.do(reset={"label": "fresh"})
    await story.say("Too long to be sent whole. " * 45_000, Reply(finish="refused"))


async def rewinds(story):
    said = [{"role": "user", "text": "Hello."}, {"role": "assistant", "text": "Hello again."}]
    await story.create(history=said)
    await story.say("Report.", Call("report"), "All is well.")
    await story.do("All is still well.", rewind={"regenerate": True})
    await story.do(reset={})
    await story.do("Good day.", rewind={"input": {"text": "Greet me."}})


async def providers(story):
    """A provider is down, wants a key, stops a message, cannot finish, and then cites a page."""
    await story.create()
    await story.submit(*[Reply(status=503)] * 4, send={"input": {"text": "Are you there?"}})
    await story.client.until(lambda session: session.waits, story.id)
    await story.do(Reply(status=401), retry={})
    await story.do("", "I am.", retry={})
    await story.say("Something that a filter stops.", Reply("I was about", finish="refused"))
    unfinished = chunk("abort", content="It") | {"usage": {"prompt_tokens": 9}}
    cited = Reply("It is sunny.", cites="https://weather.example/today")
    await story.say("How is the weather?", Reply(raw=sse(unfinished)), cited)


async def tools(story):
    await story.create()
    await story.say("Report.", Reply(calls=[Call("report"), Call("chart")]), "All is well.")
    await story.say("Refund.", REFUND)
    await story.approve("Done.")
    await story.do(set_client_tools={"tools": [LOCATE]})
    await story.say("Where am I?", Call("locate"))
    await story.answer("claim_tool")
    await story.answer("tool_result", "At home.", content="home")
    await story.do(pause={})
    await story.say("Still there?")
    await story.do(resume={})


async def guards(story):
    await story.create("guarded")
    await story.say("Something forbidden.")
    await story.say("Your opinion?", "It is doubtful.")
    await story.approve()


async def background(story):
    await story.create("busy")
    await story.say("Repay me.", REPAY, "I have asked.")
    await story.approve("It is repaid.")
    (call,) = (await story.say("And again.", REPAY, "I have asked.")).background_calls
    await story.do(cancel_call={"call_id": call.id})


async def question(story):
    await story.create("curious")
    await story.say("A shirt.", QUESTION)
    await story.answer("answer", "Large it is.", text="large")


async def workers(story):
    """One worker is lost with the call, and another then runs it."""
    first = await RawWorker.connect(story.client)
    await story.create("cashier")
    await story.submit(PAY, "It is paid.", send={"input": {"text": "Pay."}})
    await first.next("call")
    first.die()
    second = await RawWorker.connect(story.client)
    await second.answer(await second.next("call"))
    await story.settled()
    await second.send(drain={})
    await second.next(None)
    second.die()


async def own_memory(story):
    await story.create("attentive")
    await story.say("Note it.", Call("remember", {"text": "The order is number 7."}), "Noted.")


async def shared_memory(story):
    await story.create("personal", metadata={"user": "u-1"})
    await story.say("I like tea.", Call("remember", {"text": "They like tea."}), "Noted.")


async def loops(story):
    await story.create()
    hourly = FOREVER | {"every": {"seconds": 3600}, "agent_can_stop": True}
    await story.do(REFUSAL, start_loop={"spec": hourly})
    for _ in range(4):
        await story.do(REFUSAL, run_loop={"loop": 1})
    await story.do(Call("stop_loop", {"reason": "it is up"}), "Up.", retry_loop={"loop": 1})

    patient = FOREVER | {"planner": "patient", "signal_key": "outage"}
    await story.do(start_loop={"spec": patient})
    await story.do(signal={"key": "outage"})
    await story.do(stop_loop={"loop": 2})

    await story.do(start_loop={"spec": patient})
    await story.do(pause_loop={"loop": 3})
    await story.do(signal={"key": "deployed", "payload_json": '{"version": 2}'})
    await story.do(resume_loop={"loop": 3})


async def delegation(story):
    await story.create("lead")
    await story.do(set_client_tools={"tools": [LOCATE]})
    await story.say("Find me.", Call("clerk", {"task": "Locate the user."}), Call("locate"))
    await story.answer("claim_tool")
    await story.client.until(lambda session: session.waits[0].client_tool.claimed, story.id)
    await story.answer("tool_result", "At home.", "You are at home.", content="home")
    await story.client.until(lambda session: not session.active_turn, story.id)
    await story.say("Pass me on.", Call("handoff", {"agent": "default"}), "Hello.")


async def relayed_answer(story):
    await story.create("lead")
    await story.say("Have it refunded.", Call("clerk", {"task": "Refund."}), REFUND)
    await story.approve("Refunded.", "It was refunded.")
    await story.client.until(lambda session: not session.active_turn, story.id)


async def faulted(story):
    """One bug ends a turn. A second, in the ending of turns, drops all work."""
    await story.create()
    with mock.patch.object(progress, "advance_turn", side_effect=RuntimeError("a staged bug")):
        await story.say("This meets a bug.")
        with mock.patch.object(turns, "end_turn", side_effect=RuntimeError("another")):
            await story.say("This meets two.")
    await story.say("And this meets none.")
    events = await story.client.events(story.id)
    dropped = [e.session_faulted.dropped for e in events if e.HasField("session_faulted")]
    assert dropped == [False, True]


async def workflow(story):
    story.model.add("Far too many words here.", "It is faster.")
    await story.client.StartWorkflow(
        name="announce", session_id=story.id, input_json='{"version": "2.4"}'
    )
    await story.approve()


async def retried_map(story):
    await story.client.StartWorkflow(
        name="repay", session_id=story.id, input_json='{"amounts": [1, "all"]}'
    )
    await story.settled()
    await story.do(retry_workflow={})


async def fork(story):
    await story.client.ForkSession(
        session_id="conversation", anchor="kind", new_session_id=story.id
    )


async def imported(story):
    data = await joined(story.client.ExportSession(session_id="tools"))
    await story.client.stub.ImportSession([pb.ImportSessionRequest(session_id=story.id, data=data)])


async def deleted(story):
    await story.client.run("Forget me.", story.id)
    await story.client.DeleteSession(session_id=story.id)


async def waiting_call(story):
    await story.create()
    await story.say("Refund.", REFUND)
    await story.say("And then?")


async def waiting_child(story):
    await story.create("lead")
    await story.say("Have it refunded.", Call("clerk", {"task": "Refund."}), REFUND)


async def waiting_background(story):
    await story.create("busy")
    await story.say("Repay me.", REPAY, "I have asked.")


async def waiting_question(story):
    await story.create("curious")
    await story.say("A shirt.", QUESTION)


async def waiting_for_worker(story):
    await story.create("cashier")
    await story.submit(PAY, send={"input": {"text": "Pay."}})
    await story.client.until(lambda session: session.waits, story.id)


async def waiting_workflow(story):
    story.model.add("It is faster.")
    await story.client.StartWorkflow(
        name="announce", session_id=story.id, input_json='{"version": "2.5"}'
    )
    await story.settled()


async def redacted(story):
    await story.create()
    await story.say("My password is swordfish.", Reply("Noted.", reasoning="It is swordfish."))
    await story.do("A password was given.", reset={"summarize": True})
    await story.client.RedactMessage(session_id=story.id, seq=2)
    await story.say("Are you there?", "I am.")


async def cut_call(story):
    await story.create("busy")
    await story.submit(Call("crawl"), "It has begun.", send={"input": {"text": "Crawl."}})
    await story.client.until(lambda session: not session.active_turn, story.id)


async def after_the_cut_call(story):
    story.id = "cut_call"
    await story.say("How did it go?", "It was stopped.", "Nobody knows.")


async def revised(story):
    """It begins under an earlier config, and keeps its own temperature."""
    with mock.patch.object(spec, "present", _earlier_revision):
        agent = {"profile": {"temperature": 0.5}}
        await story.client.CreateSession(session_id=story.id, agent=agent)
    await story.say("Hello.", "Hi.")
    await story.do(update_agent={"agent": {"pin": True}})


def _earlier_revision(policy, name, present=spec.present):
    (earlier := present(policy, name)).MergeFrom(pb.AgentSpec(instructions="Be.", revision="1"))
    return earlier


async def cut(story):
    await story.create()
    await story.hold("Tell a story.")


async def cut_again(story):
    """Goes on with the turn that the restart cut, and leaves another for the reader's server."""
    story.id = "cut"
    await story.say("Go on.")
    await story.hold("Another.")


# The server stops and starts again between the two.
SITTINGS = (
    [
        *(conversation, context, tools, guards, own_memory, shared_memory, loops, delegation),
        *(relayed_answer, faulted, providers, background, question, workers, rewinds),
        *(waiting_background, waiting_question, waiting_for_worker, redacted, cut_call),
        *(revised, retried_map),
        *(workflow, fork, imported, deleted, waiting_call, waiting_child, waiting_workflow, cut),
    ],
    [after_the_cut_call, cut_again],
)
