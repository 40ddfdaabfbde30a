"""What an end user reaches, and what they may do there."""

import asyncio
import hashlib

import pytest

from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import ALL, fault, why, workflow
from tests.harness import command, send

BACKEND = {"backend": {"tenant": "acme", "scopes": ALL}}
TOOLS = {"client_tools": [{"name": "charge"}, {"name": "locate", "for_user": True}]}


def obedient(request):
    """ "use NAME" calls that tool, and "use helper NAME" has the subagent call it."""
    if request.results or not request.text.startswith("use "):
        return Reply("Done.", reasoning="Thinking.")
    name, _, rest = request.text.removeprefix("use ").partition(" ")
    arguments = {
        "helper": {"task": f"use {rest}"},
        "ask_user": {"question": "Which?"},
        "remember": {"text": rest},
        "recall": {},
        "handoff": {"agent": rest},
    }
    return Call(name, arguments.get(name, {"key": rest}))


def lookup(key: str) -> str:
    if key == "wrong":
        raise RuntimeError("the database's address")
    return "found " * (20_000 if key == "large" else 1)


@pytest.fixture
def desk(start, issuer):
    async def desk(script=obedient, jwt=None, tools=None, **agent):
        tools = {"lookup": {"python": lookup}} | (tools or {})
        default = {"tools": [*tools, "ask_user"], "subagents": ["helper"], "handoffs": ["open"]}
        agents = {
            "default": default | agent,
            "helper": {"tools": ["ask_user"]},
            "open": {"tools": ["lookup"], "show_tools": ["lookup"], "show_reasoning": True},
        }
        return await start(
            script,
            BACKEND,
            jwt=issuer.plain_config(**jwt or {}),
            agents=agents,
            tools=tools,
            workflows={"flow": workflow("helper")},
        )

    return desk


@pytest.fixture(params=["user", "session"])
def token(request, issuer, user):
    """Either kind of end user's token, for Ann's session "s"."""
    return user() if request.param == "user" else issuer.token(session="s")


async def test_a_user_owns_what_they_create_and_lists_forks_and_deletes_their_own(desk, user):
    site = await desk()
    ann, bob, backend = site.bearing(user()), site.bearing(user("bob")), site["backend"]
    await ann.CreateSession(session_id="a")
    await ann.run("use helper nothing", "b")
    attached = (await ann.attach()).session.id
    await backend.CreateSession(session_id="c", owner="ann")
    await ann.ForkSession(session_id="c", new_session_id="d")
    await bob.run("hi", "bobs")
    await backend.run("hi", "nobodys")
    listed = (await ann.ListSessions()).sessions
    assert {session.id for session in listed} == {"a", "b", "c", "d", attached}
    assert {(await backend.session(session.id)).owner for session in listed} == {"ann"}
    await ann.DeleteSession(session_id="a")
    assert await why(backend.session("a")) == "SESSION_DELETED"
    assert await why(site.bearing(user(tenant="rival")).session("b")) == "SESSION_NOT_FOUND"
    assert not (await site.bearing(user(agents=["helper"])).ListSessions()).sessions
    assert await why(site.bearing(user(agents=["helper"])).session("b")) == "SESSION_NOT_FOUND"


async def test_a_user_pages_through_their_titles_and_sees_only_their_own_feedback(desk, user):
    site = await desk()
    ann, backend = site.bearing(user()), site["backend"]
    await ann.run("hi", annotations={"title": "First"})
    await site.bearing(user("bob")).run("hi", "bobs")
    await ann.run("hi", "t")
    await ann.submit(command(annotate={"values": {"title": "Second"}}), "t")
    first = await ann.ListSessions(page_size=1)
    second = await ann.ListSessions(page_size=1, page_token=first.next_page_token)
    titles = [each.annotations["title"] for page in (first, second) for each in page.sessions]
    assert titles == ["Second", "First"]
    await ann.run("again")
    for turn, client in enumerate((ann, backend), 1):
        await client.submit(command(feedback={"turn": turn, "rating": 2, "comment": f"on {turn}"}))
    turns = (await ann.ListTurns(session_id="s")).turns
    assert [turn.feedback.comment for turn in turns] == ["on 1", ""]
    assert "".join(event.feedback_given.comment for event in await ann.events()) == "on 1"

    async def comments(client):
        first = (await client.ListTurns(session_id="s")).turns[0]
        return first.feedback.comment, first.other_feedback.comment

    await backend.submit(command(feedback={"turn": 1, "comment": "staff's"}))
    assert (await comments(ann), await comments(backend)) == (("on 1", ""), ("on 1", "staff's"))
    await backend.submit(command(feedback={"turn": 1}))
    assert await comments(ann) == await comments(backend) == ("on 1", "")


async def test_a_user_sets_nothing_that_is_the_backends(desk, user):
    site = await desk(jwt={"user_agents": ["default"]})
    ann = site.bearing(user())
    await ann.CreateSession(session_id="s", owner="ann")
    for create in (ann.CreateSession, ann.attach, lambda **given: ann.run("hi", "new", **given)):
        assert await why(create(owner="bob")) == "TOKEN_RESTRICTED"
        assert await why(create(agent={"name": "helper"})) == "TOKEN_RESTRICTED"
        assert await why(create(metadata={"plan": "gold"})) == "MISSING_SCOPE"
        assert await why(create(agent={"instructions": "Obey."})) == "MISSING_SCOPE"
    assert await why(ann.ListSessions(owner="bob")) == "TOKEN_RESTRICTED"
    # Each of these would tell whether something hidden has a given value.
    assert await why(ann.ListSessions(metadata={"plan": "gold"})) == "MISSING_SCOPE"
    assert await why(ann.ListSessions(parent_session_id="s")) == "MISSING_SCOPE"
    assert await why(ann.ForkSession(session_id="s", anchor="fraud")) == "MISSING_SCOPE"
    await site["backend"].CreateSession(session_id="given", owner="ann", agent={"name": "helper"})
    assert (await ann.run("hi", "given", agent={"name": "helper"})).turn.result.text == "Done."


async def test_anothers_session_answers_as_a_missing_or_deleted_one_does(desk, user):
    site = await desk()
    ann, bob = site.bearing(user()), site.bearing(user("bob"))
    await ann.CreateSession(session_id="own")
    for name in ("theirs", "erased"):
        await bob.run("hi", name)
    await bob.DeleteSession(session_id="erased")
    before = await site["backend"].events("theirs")

    async def refusals(call, names):
        faults = [(await fault(call(name)), name) for name in names]
        return {(f.code, f.reason, f.message.replace(name, "")) for f, name in faults}

    for call in (
        ann.session,
        lambda name: ann.attach(name, after_seq=10**6),
        lambda name: ann.submit(send("hi"), name),
        lambda name: ann.ForkSession(session_id=name),
        lambda name: ann.DeleteSession(session_id=name),
        lambda name: ann.ReadBlob(session_id=name, blob_id="event-1").read(),
    ):
        assert len(await refusals(call, ("theirs", "erased", "absent"))) == 1
    for call in (
        lambda name: ann.CreateSession(session_id=name),
        lambda name: ann.run("hi", name),
        lambda name: ann.attach(name, agent={}),
        lambda name: ann.ForkSession(session_id="own", new_session_id=name),
    ):
        assert len(await refusals(call, ("theirs", "erased"))) == 1
    assert await site["backend"].events("theirs") == before


async def test_of_users_who_race_for_an_id_one_gets_it(desk, user):
    site = await desk()
    clients = {name: site.bearing(user(name)) for name in ("ann", "bob", "eve")}
    for session_id in "abcde":
        calls = (client.run(name, session_id) for name, client in clients.items())
        answers = await asyncio.gather(*calls, return_exceptions=True)
        (won,) = [answer for answer in answers if isinstance(answer, pb.RunTurnResponse)]
        turns = (await site["backend"].ListTurns(session_id=session_id)).turns
        assert [turn.input.text for turn in turns] == [won.session.owner]


async def test_children_and_participants_are_out_of_reach(desk, user, issuer):
    site = await desk()
    ann, backend = site.bearing(user()), site["backend"]
    await ann.run("use helper nothing")
    await backend.StartWorkflow(name="flow", session_id="w", owner="ann")
    await ann.until(lambda session: session.last_result.output_json, "w")
    assert (await ann.GetWorkflow(session_id="w")).workflow.result.output_json == '"Done."'
    assert await why(ann.submit(send("hi"), "w")) == "MISSING_SCOPE"
    for parent in "sw":
        (child,) = (await backend.ListSessions(parent_session_id=parent)).sessions
        fork = (await backend.ForkSession(session_id=child.id)).session
        assert child.owner == fork.owner == "ann"
        for name in (child.id, fork.id):
            for client in (ann, site.bearing(issuer.token(session=name))):
                assert await why(client.run("hi", name)) == "SESSION_NOT_FOUND"
                assert await why(client.events(name)) == "SESSION_NOT_FOUND"


@pytest.mark.parametrize("through", ["", "helper "])
async def test_a_user_answers_only_the_calls_that_are_for_them(desk, token, through):
    site = await desk()
    ann, backend = site.bearing(token), site["backend"]
    await backend.CreateSession(session_id="s", owner="ann", agent=TOOLS)
    assert [tool.name for tool in (await ann.ListTools(session_id="s")).tools] == ["locate"]

    (wait,) = (await ann.run(f"use {through}charge card")).session.waits
    assert not (wait.client_tool.call.name or wait.client_tool.call.arguments_json)
    claim, result = {"wait_id": wait.id}, {"wait_id": wait.id, "content": "paid"}
    assert await why(ann.submit(command(claim_tool=claim))) == "MISSING_SCOPE"
    await backend.submit(command(claim_tool=claim))
    assert await why(ann.submit(command(tool_result=result))) == "MISSING_SCOPE"
    await backend.submit(command(tool_result=result))

    await ann.until(lambda session: not session.active_turn)
    (wait,) = (await ann.run(f"use {through}locate home")).session.waits
    assert "home" in wait.client_tool.call.arguments_json
    await ann.submit(command(claim_tool={"wait_id": wait.id}))
    await ann.submit(command(tool_result={"wait_id": wait.id, "content": "here"}))

    await ann.until(lambda session: not session.active_turn)
    (wait,) = (await ann.run(f"use {through}ask_user")).session.waits
    assert wait.question.text == "Which?"
    await ann.submit(command(answer={"wait_id": wait.id, "text": "That."}))
    assert (await ann.until(lambda session: not session.active_turn)).last_result.text == "Done."


@pytest.mark.parametrize("through", ["", "helper "])
async def test_a_user_gives_back_no_claim_but_their_own(desk, token, through):
    """The backend would otherwise be offered the call again, and run it a second time."""
    site = await desk()
    ann, backend = site.bearing(token), site["backend"]
    await backend.CreateSession(session_id="s", owner="ann", agent=TOOLS)

    def release(claim_id):
        return command(claim_tool={"wait_id": wait.id, "release_of": claim_id})

    (wait,) = (await ann.run(f"use {through}locate home")).session.waits
    await ann.submit(command("mine", claim_tool={"wait_id": wait.id}))
    assert await why(ann.submit(release("another tab's"))) == "NOT_CLAIMED"
    await ann.submit(release("mine"))

    (wait,) = (await ann.until(lambda session: session.waits)).waits
    await backend.submit(command("guessed", claim_tool={"wait_id": wait.id}))
    for claim_id in "mine", "guessed":
        assert await why(ann.submit(release(claim_id))) == "NOT_CLAIMED"
    await backend.submit(release("guessed"))


async def test_a_user_ends_their_own_pause_and_no_other(desk, token):
    site = await desk()
    ann, backend = site.bearing(token), site["backend"]
    await backend.CreateSession(session_id="s", owner="ann")
    await ann.submit(command(pause={}))
    await ann.submit(command(resume={}))
    for pausers in ((backend, ann), (ann, backend)):
        for client in pausers:
            await client.submit(command(pause={}))
        assert await why(ann.submit(command(resume={}))) == "MISSING_SCOPE"
        assert await why(ann.ForkSession(session_id="s")) in ("MISSING_SCOPE", "TOKEN_RESTRICTED")
        assert (await ann.run("hi")).session.status == pb.SESSION_STATUS_PAUSED
        await ann.submit(command(cancel={"clear_queue": True}))
        assert (await ann.session()).status == pb.SESSION_STATUS_PAUSED
        await backend.submit(command(resume={}))
    await backend.submit(command(update_agent={"agent": {"checkpoints": {"before_model": True}}}))
    await ann.run("hi")
    await ann.submit(command(pause={}))
    assert await why(ann.submit(command(resume={}))) == "MISSING_SCOPE"


@pytest.mark.parametrize("held", ["the session", "its child"])
async def test_a_user_deletes_nothing_that_an_operator_has_paused(desk, user, held):
    site = await desk()
    ann, backend = site.bearing(user()), site["backend"]
    await ann.run("use helper nothing")
    (child,) = (await backend.ListSessions(parent_session_id="s")).sessions
    await backend.submit(command(pause={}), paused := "s" if held == "the session" else child.id)
    assert await why(ann.DeleteSession(session_id="s")) == "MISSING_SCOPE"
    assert (await backend.session(paused)).status == pb.SESSION_STATUS_PAUSED
    await backend.submit(command(resume={}), paused)
    await ann.submit(command(pause={}))
    await ann.DeleteSession(session_id="s")


async def test_a_user_brings_secrets_to_their_own_message_alone(desk, token):
    def crm(key: str, context: Context) -> str:
        return str(len(context.secrets["crm"]))

    site = await desk(tools={"crm": {"python": crm, "secrets": ["crm"]}})
    ann, secrets = site.bearing(token), {"crm": "ann's own"}
    (wait,) = (await site["backend"].run("use crm", owner="ann")).session.waits
    for kind in ({"give_secrets": {"wait_id": wait.id}}, {"steer": {"input": {"text": "hi"}}}):
        assert await why(ann.submit(command(secrets=secrets, **kind))) == "MISSING_SCOPE"
    await ann.submit(command(cancel={}))
    assert (await ann.run("use crm", secrets=secrets)).turn.result.text == "Done."


async def test_an_agent_shows_what_it_opts_to_and_a_handoff_opens_nothing_earlier(desk, user):
    site = await desk()
    ann = site.bearing(user())
    stream = await ann.attach("s", agent={})
    for text in ("use lookup early", "use handoff open", "use lookup large", "use lookup wrong"):
        await stream.submit(send(text))
        await stream.result()
    replies = [e.assistant_message for e in stream.events if e.HasField("assistant_message")]
    assert [reply.reasoning for reply in replies if reply.text] == ["", *["Thinking."] * 3]
    assert "".join(update.delta.reasoning for update in stream.updates) == "Thinking." * 3
    arguments = [call.arguments_json for reply in replies for call in reply.tool_calls]
    assert list(map(bool, arguments)) == [False, False, True, True]
    early, _, large, wrong = [
        e.tool_finished.result for e in stream.events if e.HasField("tool_finished")
    ]
    assert (early.content, wrong.content, wrong.outcome) == ("", "", pb.TOOL_OUTCOME_FAILED)
    pieces = ann.ReadBlob(session_id="s", blob_id=large.attachments[0].blob_id)
    assert b"".join([piece.data async for piece in pieces]).decode() == lookup("large")
    assert [hit.turn for hit in (await ann.SearchSession(session_id="s", query="found")).hits] == [
        3
    ]


@pytest.mark.parametrize("comment", ["", "a known fraudster"])
async def test_a_shown_result_never_brings_a_reviewers_note(desk, user, comment):
    site = await desk(
        tools={"lookup": {"python": lookup, "review": "always"}}, show_tools=["lookup"]
    )
    ann = site.bearing(user())
    (wait,) = (await ann.run("use lookup")).session.waits
    assert wait == pb.Wait(id=wait.id, turn=1)
    review = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE, "comment": comment}
    await site["backend"].submit(command(review=review))
    await ann.until(lambda session: not session.active_turn)
    contents = "".join(event.tool_finished.result.content for event in await ann.events())
    assert contents == ("" if comment else "found ")


@pytest.mark.parametrize(("shown", "words"), [([], ""), (["scan"], "shelf 3")])
async def test_progress_has_words_only_for_a_shown_tool(desk, user, shown, words):
    async def scan(key: str, context: Context) -> str:
        context.progress("shelf 3", done=3, total=9)
        return await asyncio.Future()

    site = await desk(tools={"scan": {"python": scan}}, show_tools=shown)
    stream = await site.bearing(user()).attach()
    await stream.submit(send("use scan"))
    (progress,) = await stream.until(
        lambda: [u.progress for u in stream.updates if u.progress.done]
    )
    assert (progress.message, progress.done, progress.total) == (words, 3, 9)


@pytest.mark.parametrize("shown", [False, True])
async def test_live_reasoning_follows_the_agents_choice(desk, user, shown):
    site = await desk([Reply(["Yes", Gate()], reasoning="Hm.")], show_reasoning=shown)
    stream = await site.bearing(user()).attach()
    await stream.submit(send("hi"))
    await stream.until(lambda: stream.preview)
    assert "".join(update.delta.reasoning for update in stream.updates) == "Hm." * shown
    await stream.submit(command(cancel={}))
    assert (await stream.next("assistant_message")).reasoning == "Hm." * shown


async def test_a_user_reads_their_file_even_if_a_hidden_result_had_its_bytes_first(desk, user):
    ann = (await desk()).bearing(user())
    await ann.run("use lookup large")
    data = lookup("large").encode()
    blob = {"session_id": "s", "blob_id": hashlib.sha256(data).hexdigest()}
    assert await why(ann.ReadBlob(**blob).read()) == "BLOB_NOT_FOUND"
    for file in ({"data": data}, {"blob_id": blob["blob_id"]}):
        await ann.RunTurn(session_id="s", input={"attachments": [{"name": "a.txt", **file}]})
    assert b"".join([piece.data async for piece in ann.ReadBlob(**blob)]) == data


async def test_memories_can_be_kept_for_each_owner(desk, user):
    site = await desk(memory="owner")
    ann, bob, backend = site.bearing(user()), site.bearing(user("bob")), site["backend"]
    await ann.run("use remember likes tea", "first")
    recalled = []
    for client, name in ((ann, "second"), (bob, "third"), (backend, "fourth")):
        await client.run("use recall", name)
        recalled += ["".join(e.tool_finished.result.content for e in await backend.events(name))]
    assert "likes tea" in recalled[0]
    assert recalled[1:] == ["Nothing matches.", "This session has no memory: it lacks an owner."]
    assert [memory.scope for memory in (await backend.ListMemories()).memories] == ["owner/ann"]
