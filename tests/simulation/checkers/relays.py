"""The ack of an answer to a descendant's wait tells the truth about the descendant's journal."""

from dataclasses import dataclass

from sojourn import v1 as pb


@dataclass(eq=False)
class Sent:
    origin: object  # the session that the client spoke to
    command: pb.Command
    wait_id: str
    earlier: list  # the tries of the same command before it
    repeats_an_acked_one: bool
    applied: int = 0
    accepted: bool = False
    refused: bool = False

    @property
    def path(self):
        return self.wait_id.split("/")[:-1]


class Relays:
    def __init__(self, session):
        self._session, self._world = session, session.world
        self._sent = session.world.relayed  # by actor, for all sessions

    def _tries(self, command):
        """Every time that a command with an id was sent to this session."""
        here = (sent for sent in self._sent.values() if sent.origin is self._session)
        return [sent for sent in here if command.id and sent.command == command]

    def relaying(self, item):
        command = item.command
        wait_id = getattr(command, command.WhichOneof("kind")).wait_id
        earlier = self._tries(command)
        repeat = any(sent.accepted for sent in earlier)
        self._sent[item.actor.name] = Sent(self._session, command, wait_id, earlier, repeat)

    def written(self, event):
        sent = self._sent.get(event.actor)
        if sent is None or sent.path[-1] != self._session.id:
            return
        own_id = sent.wait_id.rpartition("/")[2]
        if event.wait_ended.wait_id == own_id or event.HasField("tool_started"):
            sent.applied += 1
            assert not sent.refused, "a refused answer was applied"
            self._check_no_cancel_came_first(event.actor, sent)

    def _check_no_cancel_came_first(self, actor, sent):
        for parent_id, child_id in zip([sent.origin.id, *sent.path], sent.path, strict=False):
            cancelled = False
            for event in self._world.find(parent_id).disk.events:
                if (order := event.order_given.order).child_session_id != child_id:
                    continue
                if event.actor == actor and order.HasField("answer"):
                    assert not cancelled, "an answer overtook a cancel"
                    break
                cancelled = order.cancel or (cancelled and not order.HasField("assignment"))

    def relay_acked(self, item, ack):
        sent = self._sent[item.actor.name]
        if not self._world.deleted.keys().isdisjoint(sent.path):
            return  # Its receipt went with the descendant.
        if sent.origin.id in self._world.deleted:
            return  # The client is told of the deletion, which is no verdict on its answer.
        if sent.repeats_an_acked_one:
            assert ack.duplicate, "a repeated answer is no duplicate"
        assert not ack.duplicate or self._tries(sent.command)[1:], "a first try is a duplicate"
        if ack.HasField("failure"):
            for each in (*sent.earlier, sent):
                each.refused = True
                assert not each.applied, "a refused answer was applied"
            return
        self._world.trace.append("a relayed duplicate" if ack.duplicate else "a relayed ack")
        assert ack.command_id == sent.command.id, "an ack names another command"
        if sent.command.HasField("claim_tool"):
            self._world.trace.append("a relayed claim")
            rivals = (other for other in self._sent.values() if other.accepted)
            for other in rivals:
                same_claim = other.command.claim_tool == sent.command.claim_tool
                assert not same_claim or other in self._tries(sent.command), "two claims both won"
        tries = self._tries(sent.command) if ack.duplicate else [sent]
        assert sum(each.applied for each in tries) == 1, "an accepted answer was not applied once"
        sent.accepted = True

    def quiet(self):
        assert not self._session.callers, "a relayed input is never answered"
