"""After the storm nothing fails any more, and every session must finish its work and take more."""

from sojourn import v1 as pb
from sojourn_server.core import views
from sojourn_server.core.units import millis
from tests.simulation import configs

_ROUNDS = 1000


def heal(world, *, twice=False):
    """With `twice`, each session must take one more message after another restart."""
    world.trace.append("calm")
    world.injection.over = True
    world.runners.heal()
    world.askers.rate = 0
    world.models.heal()
    world.providers.heal()
    world.network.loss_rate = 0
    world.start(configs.generous())
    for session in world.stored():
        for number in session.disk.load().loops:
            world.network.submit(session, pb.Command(stop_loop={"loop": number}))
    _settle(world)
    _converse(world)
    if twice:
        world.start(configs.generous())
        _converse(world)
    for session in world.stored():
        session.checkers.tell("healed")


def _converse(world):
    for session in world.stored():
        afresh = {"agent": {"name": "default"}, "lift_restrictions": True}
        world.network.submit(session, pb.Command(update_agent=afresh))
        world.network.submit(session, pb.Command(send={"input": {"text": world.word()}}))
    turns = {session: session.disk.load().turn_count + 1 for session in world.stored()}
    _settle(world)
    for session, turn in turns.items():
        state = session.state
        completed = state.last_result.status == pb.TURN_STATUS_COMPLETED
        assert completed and state.turn_count >= turn, f"{session.id} is bricked"


def _settle(world):
    """Gives the sessions all that they ask for, but cancels nothing and wakes nobody unasked."""
    for _ in range(_ROUNDS):
        if busy := [session for session in world.sessions.values() if session.backlog]:
            for session in busy:
                world.round(session)
        elif unfinished := world.unfinished():
            for session, work in unfinished:
                world.finish(session, work)
        elif not _grant_a_wish(world):
            return
    raise AssertionError("the sessions never come to rest")


def _grant_a_wish(world):
    world.notice_quiet()
    states = [(session, session.state or session.disk.load()) for session in world.stored()]
    for session, state in states:
        if state.pause is not None:
            world.network.submit(session, pb.Command(resume={}))
            return True
    if world.fleet.serve():
        return True
    outages = [wait for _, state in states for wait in state.waits.values() if wait.outage.model]
    if outages:
        world.now_ms = max(world.now_ms, *(millis(wait.expire_time) for wait in outages))
        world.tick()
        return True
    for session, state in states:
        if state.all_waits and _is_at_the_top(world, session, state):
            _end_a_wait(world, session, state)
            return True
    for session, state in states:
        assert not state.active and not state.queue, f"a turn of {session.id} is stuck"
        assert not state.background, f"a background call of {session.id} is stuck"
    return False


def _is_at_the_top(world, session, state):
    """Whether no parent shows its waits."""
    if state.link is None or state.link.result or state.parent_id in world.deleted:
        return True
    return session.id not in world.sessions[state.parent_id].disk.load().children


def _end_a_wait(world, session, state):
    delays = [
        millis(wait.expire_time) for wait in state.waits.values() if wait.HasField("provider")
    ]
    world.now_ms = max([world.now_ms, *delays])
    world.tick()
    world.clients.view = views.session_view(session.id, state, hibernated=False)
    world.network.submit(session, world.clients.answer())
