"""Crafted imports that the fuzzer once got through, kept so that no seed has to find them again."""

import copy

import pytest

from sojourn import v1 as pb
from tests.compatibility.agents import CONFIG
from tests.conversation.support import refused
from tests.faults.support import assert_takes_a_message
from tests.fuzz.corpus import corpus
from tests.harness import command


def ending_in(kind):
    """The start of a real journal, up to its first event of this kind."""
    return next(
        copy.deepcopy(journal[: event.seq])
        for journal in corpus().journals
        for event in journal
        if event.HasField(kind)
    )


def import_(client, events):
    request = pb.ImportSessionRequest(session_id="s", data=corpus().export(events))
    return client.stub.ImportSession([request])


@pytest.fixture
async def client(serve):
    return (await serve(config=CONFIG))[0]


async def test_a_workflow_that_has_not_begun_has_its_participants_checked(client):
    events = ending_in("workflow_opened")
    events[-1].workflow_opened.definition.participants["clerk"].tools.names.append("report")
    assert await refused(import_(client, events)) == ("PERMISSION_DENIED", "NOT_ALLOWED")


async def test_a_checkpoint_with_no_turn_can_be_resumed(client):
    events = ending_in("session_paused")
    events[-1].session_paused.checkpoint = True
    await import_(client, events)
    await client.submit(command(resume={}))
    await assert_takes_a_message(client)


async def test_a_planner_at_work_in_a_turn_that_has_ended_is_refused(client):
    events = ending_in("loop_plan_started")
    events[-1].turn = 1
    assert await refused(import_(client, events)) == ("INVALID_ARGUMENT", "INVALID_EXPORT")
