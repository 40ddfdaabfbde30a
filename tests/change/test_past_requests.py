"""What a model was sent: what is recorded, what is not, and what says so."""

import contextlib
import copy
import io
import json
import sqlite3

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.api.archive import Decoder, Encoder, Kind
from sojourn_server.core import sent
from sojourn_server.models import openai_chat, records
from sojourn_server.testing import Gate, Reply, ScriptedModel, ScriptedServer
from tests.change.support import PNG, PRIVATE, exported, last_reply, positions, rebuilt, refusal
from tests.harness import ServerProcess, model_config


def count(folder, table):
    with contextlib.closing(sqlite3.connect(folder / "sojourn.db")) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_a_reply_names_its_request_and_reading_it_wakes_nothing(start):
    client, model = start(instructions="Old.", extra_body={"seed": 1})
    client.session("s", agent="default").call("Hi " * 200_000)
    client, _ = start(instructions="New.", api="anthropic")
    request = last_reply(session := client.session("s"))
    assert request.body == model.requests[-1].raw
    assert (request.exact, request.purpose, request.model) == (True, "reply", "scripted:model")
    assert (request.number, request.count, list(request.gaps)) == (1, 1, [])
    assert request == session.model_request(request.began_seq)
    assert session.info().hibernated
    assert not any(event.requests for event in session.events())
    assert refusal(session.model_request, 1) == "INVALID_ARGUMENT"
    assert refusal(session.model_request, 0) == "INVALID_ARGUMENT"
    assert refusal(session.model_request, 99) == "CURSOR_PAST_END"
    assert refusal(last_reply, session, number=2) == "INVALID_ARGUMENT"


def test_a_call_that_failed_keeps_its_last_requests(start):
    tries = sent.MAX_REQUESTS + 2
    flaky = [Reply("Half", garbage=True)] * tries
    client, model = start(
        flaky, config={"providers": {"scripted": {"retries": tries - 1}}}, patience=0
    )
    with pytest.raises(sojourn.TurnFailedError):
        (session := client.session("s", agent="default")).call("Hi.")
    (began,) = positions(session, "reply_started")
    request = session.model_request(began)
    assert (request.exact, request.count, request.body) == (True, tries, model.requests[0].raw)
    assert session.model_request(began, number=3).exact
    assert refusal(session.model_request, began, number=2) == "REQUEST_NOT_RECORDED"


def test_a_request_without_earlier_files_is_rebuilt_so(start):
    def blind(request):
        has_files = any(message.media for message in request.messages)
        refuses = has_files and len(request.messages) > 1
        return Reply(status=400, error="Too many images") if refuses else "Seen."

    client, model = start(blind)
    session = client.session("s", agent="default")
    session.call("Look.", attachments=[pb.Attachment(media_type="image/png", data=PNG)])
    for _ in range(2):
        session.call("Again.")
        assert not any(message.media for message in model.requests[-1].messages)
        assert last_reply(session).body == model.requests[-1].raw
    assert all(request.exact for request in rebuilt(session))


def test_vertex_s_request_is_given_as_it_was_reshaped(start, monkeypatch):
    monkeypatch.setenv("VERTEX_KEY", "a-key-for-vertex")
    vertex = {"vendor": "vertex", "region": "r", "project": "p", "api_key_env": "VERTEX_KEY"}
    client, _ = start(api="anthropic", config={"providers": {"scripted": vertex}}, patience=0)
    with pytest.raises(sojourn.TurnFailedError):
        (session := client.session("s", agent="default")).call("Hi.")
    request = rebuilt(session)[0]
    assert request.exact
    assert {"anthropic_version", "model"} & json.loads(request.body).keys() == {"anthropic_version"}


@pytest.mark.parametrize("guards", [[], [lambda text: None]])
def test_a_paused_reply_is_recorded_unless_a_guard_has_yet_to_see_it(start, guards):
    search = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    script = [Reply(PRIVATE, cites="https://example.com", finish="paused"), "Found."]
    client, model = start(script, api="anthropic", extra_body=search, output_guards=guards)
    (session := client.session("s", agent="default")).call("Hi.")
    first, second = rebuilt(session)
    assert first.body == model.requests[0].raw
    assert (second.body == model.requests[1].raw) == second.exact == (not guards)
    assert list(second.gaps) == [pb.REQUEST_GAP_UNGUARDED] * len(guards)
    session.redact(*positions(session, "assistant_message"))
    assert PRIVATE.encode() not in exported(session) and last_reply(session, number=1).exact


def test_planners_and_judges_are_recorded(start):
    plan = '{"stop": true, "delay_seconds": null, "reason": "Done."}'
    step = {"participant": "default", "task": "Write.", "checks": ["rhyme"]}
    config = {
        "checks": {"rhyme": {"judge": "scripted:judge", "criteria": "It rhymes."}},
        "workflows": {"w": {"steps": {"a": step}, "output": "a"}},
    }
    client, model = start(
        ["Ran.", plan, "A poem.", '{"feedback": "", "passed": true}'], config=config
    )
    session = client.session("s", agent="default")
    session.start_loop("Check.", planner=sojourn.ModelPlanner(), max_iterations=5)
    next(u for u in session.updates(after=0) if u.event.HasField("loop_finished"))
    client.start_workflow("w", id="w").wait()
    client, _ = start()
    for name, kind, purpose, index in [
        ("s", "loop_plan_started", "planner", 1),
        ("w", "check_decided", "judge", 3),
    ]:
        request = client.session(name).model_request(*positions(client.session(name), kind))
        assert (request.purpose, request.exact) == (purpose, True)
        assert request.body == model.requests[index].raw


@pytest.mark.parametrize("opts_in", [False, True])
def test_provided_context_is_stored_only_where_the_agent_opts_in(start, opts_in):
    client, model = start(instructions="Help.", context=[lambda: PRIVATE], record_context=opts_in)
    (session := client.session("s", agent="default")).call("Hi.")
    request = last_reply(session)
    assert (PRIVATE.encode() in exported(session)) == request.exact == opts_in
    assert (request.body == model.requests[-1].raw) == opts_in
    if not opts_in:
        assert list(request.gaps) == [pb.REQUEST_GAP_CONTEXT]
        assert b"Help.\\n\\n[What context providers added here was not recorded.]" in request.body


def test_a_changed_encoder_is_noticed(start, monkeypatch):
    client, _ = start(instructions="Help.")
    (session := client.session("s", agent="default")).call("Hi.")
    fields = openai_chat.OpenAIChat.fields
    monkeypatch.setattr(
        openai_chat.OpenAIChat, "fields", lambda *given: dict(reversed(fields(*given).items()))
    )
    request = last_reply(session)
    assert (request.exact, list(request.gaps)) == (False, [pb.REQUEST_GAP_ENCODER])


def test_a_call_under_way_is_given_as_planned_and_runs_no_provider(start):
    asked = []
    client, _ = start([Reply(["Once ", gate := Gate()])], context=[lambda: asked.append(1)])
    (session := client.session("s", agent="default")).cast("Hi.")
    gate.reached.wait()
    (request,) = rebuilt(session)
    assert not request.exact and b"Hi." in request.body and len(asked) == 1
    assert list(request.gaps) == [pb.REQUEST_GAP_CONTEXT, pb.REQUEST_GAP_UNCONFIRMED]
    session.cancel()
    assert [each.exact for each in rebuilt(session)] == [True]


@pytest.mark.parametrize("purpose", ["reply", "planner", "summary"])
def test_a_call_that_a_crash_cut_has_its_request(tmp_path, purpose):
    held = Reply(["Once ", gate := Gate()])
    with ScriptedModel([held] if purpose == "reply" else ["Ran.", held]) as model:
        old = 'instructions = "Old."\ncache_ttl = "1h"\nextra_body.seed = 1\n'
        old += "context_window = 4000\n"
        with ServerProcess(tmp_path, model_config(model, "anthropic") + old) as server:
            with sojourn.Client(server.address) as client:
                session = client.session("s", agent="default")
                if purpose == "planner":
                    session.start_loop("Check.", planner=sojourn.ModelPlanner(), max_iterations=2)
                elif purpose == "summary":
                    session.call("Some words. " * 700)
                    session.cast("More words. " * 300)
                else:
                    session.cast("Hi.")
                gate.reached.wait()
            server.kill()
            cut = model.requests[-1].raw
            server.configure(model_config(model) + 'instructions = "New."\n')
            server.start()
            with sojourn.Client(server.address) as client:
                request = next(r for r in rebuilt(client.session("s")) if r.purpose == purpose)
    assert request.body == cut
    assert (request.number, list(request.gaps)) == (0, [pb.REQUEST_GAP_UNCONFIRMED])


@pytest.mark.parametrize("evidence", [[], ["notes"]])
def test_a_judge_s_call_that_a_crash_cut_has_its_request(tmp_path, evidence):
    def config(criteria):
        return f"""
            evidence.notes.file = "notes.txt"
            checks.c = {{ judge = "scripted:j", criteria = "{criteria}", evidence = {evidence} }}
            workflows.w.steps.a = {{ participant = "default", task = "Write.", checks = ["c"] }}
            {model_config(model)}"""

    (tmp_path / "notes.txt").write_text("Some notes.")
    script = ["A poem.", Reply(["{", gate := Gate()]), '{"feedback": "", "passed": true}']
    with ScriptedModel(script) as model, ServerProcess(tmp_path, config("Old.")) as server:
        with sojourn.Client(server.address) as client:
            client.start_workflow("w", id="w")
            gate.reached.wait()
        server.kill()
        server.configure(config("New."))
        server.start()
        with sojourn.Client(server.address) as client:
            session = client.session("w")
            next(u for u in session.updates(after=0) if u.event.HasField("turn_finished"))
            cut, repeat = rebuilt(session)
    assert (cut.purpose, list(cut.gaps)) == ("judge", [pb.REQUEST_GAP_UNCONFIRMED])
    assert cut.body == model.requests[1].raw.replace(b"Some notes.", b"[not yet read]")
    assert repeat.exact and repeat.body == model.requests[2].raw != cut.body


def test_a_redaction_reaches_the_records_of_a_session_and_its_fork(start):
    def script(request):
        return "Notes." if request.instructions.startswith("You keep") else "Fine."

    client, _ = start(script, context=[lambda context: context.input], record_context=True)
    session = client.session("s", agent="default")
    for text in ("Hi.", f"It is {PRIVATE}.", "More. " * 50, "Bye."):
        session.call(text)
    session.compact()
    fork = session.fork()
    assert PRIVATE.encode() in rebuilt(session)[-1].body
    session.redact(positions(session, "turn_queued")[1])
    session.call("Again.")
    for each in (session, fork):
        first, *later = rebuilt(each)[:5]
        assert first.exact
        assert all(list(request.gaps) == [pb.REQUEST_GAP_REDACTED] for request in later)
        assert all(PRIVATE.encode() not in request.body for request in later)
        assert PRIVATE.encode() not in exported(each)
    assert last_reply(session).exact


def test_a_setup_is_encoded_and_stored_once_and_goes_with_its_last_session(
    start, tmp_path, monkeypatch
):
    encoded, setup = [], records.Scribe._setup
    monkeypatch.setattr(records.Scribe, "_setup", lambda *a: encoded.append(1) or setup(*a))
    client, _ = start(instructions="".join(map(str, range(20_000))))
    for name in "abc":
        for _ in range(2):
            client.session(name, agent="default", owner="ann" if name < "c" else "bo").call("Hi.")
    # The instructions take two blobs, and the settings one.
    assert (len(encoded), count(tmp_path, "blobs"), count(tmp_path, "blob_refs")) == (1, 3, 9)
    client.erase(owner="ann")
    assert count(tmp_path, "blob_refs") == 3 and last_reply(client.session("c")).exact
    client.erase(owner="bo")
    assert count(tmp_path, "blobs") == count(tmp_path, "stored_bytes WHERE bytes != 0") == 0


def test_a_turn_s_own_instructions_do_not_store_the_agent_s_again(start):
    client, model = start(instructions="".join(map(str, range(10_000))))
    (session := client.session("s", agent="default")).call("Hi.")
    before = len(exported(session))
    for minute in range(5):
        session.call("Hi.", extra_instructions=f"It is 12:0{minute}.")
    assert len(exported(session)) - before < 10_000
    assert last_reply(session).body == model.requests[-1].raw


async def changed(data, change):
    """The export, with `change` applied to each event's records."""

    async def nothing(*_):
        pass

    async def no_more():
        return
        yield

    decoder, encoder = Decoder(data, no_more(), nothing), Encoder()
    parts = [encoder.begin((await decoder.header()).session_id)]
    async for kind, body in decoder.records():
        if kind == Kind.EVENT:
            if (event := pb.Event.FromString(body)).requests:
                change(event.requests)
            body = event.SerializeToString()
        parts.append(encoder.record(kind, body))
    return io.BytesIO(b"".join([*parts, encoder.end()]))


async def test_a_forged_record_is_refused_plainly():
    def swap(records):
        for record in (record for record in records if record.HasField("setup")):
            record.setup.settings[0].CopyFrom(record.setup.instructions[0])

    def inflate(records):
        (record,) = records
        record.provided.extend([*record.setup.settings] * sent.MAX_PIECES)

    config = {"agents": {"default": {"instructions": "Help."}}}
    async with (
        ScriptedServer(None, config) as server,
        sojourn.AsyncClient(server.address) as client,
    ):
        await (session := client.session("s", agent="default")).call("Hi.")
        await session.export(file := io.BytesIO())
        forged = await client.import_session(await changed(file.getvalue(), swap), id="swapped")
        with pytest.raises(sojourn.NotFoundError, match="cannot read the record"):
            await forged.model_request(4)
        with pytest.raises(sojourn.SojournError, match="larger than any"):
            await client.import_session(await changed(file.getvalue(), inflate), id="inflated")


async def test_many_forged_records_do_not_each_get_a_copy_of_their_setup(monkeypatch):
    def multiply(records):
        if records[0].number:
            records.extend(pb.SentRequest(began_seq=4, number=n) for n in range(2, 1001))

    async with ScriptedServer() as server, sojourn.AsyncClient(server.address) as client:
        await (session := client.session("s", agent="default")).call("Hi.")
        await session.export(file := io.BytesIO())
        forged = await client.import_session(await changed(file.getvalue(), multiply), id="many")
        copies, deepcopy = [], copy.deepcopy
        monkeypatch.setattr(copy, "deepcopy", lambda each: copies.append(1) or deepcopy(each))
        assert (await forged.model_request(4)).count == 1000
        assert len(copies) < 10
