"""A provider that goes down, refuses and cuts replies, under the server's inquiry and writer."""

from types import SimpleNamespace
from unittest import mock

from sojourn import v1 as pb
from sojourn_server.clock import Pace
from sojourn_server.core.context.messages import message_of, text_of
from sojourn_server.core.context.prompt import Entry
from sojourn_server.core.effects import Failed
from sojourn_server.core.units import total_usage
from sojourn_server.effects import summary
from sojourn_server.effects.blame import Inquiry
from sojourn_server.errors import Code, Outage
from sojourn_server.models import Bill, ModelError, Overflow, PolicyStop, Rejected

POISON = "POISON"  # the provider refuses every request that holds it
UNFINISHED = "UNFINISHED"  # marks the model's words that were cut or refused
OUTAGE = "OUTAGE"  # the reason of every failure that waiting may cure
_FLAWS = {"cut": 2, "empty": 1, "all reasoning": 1, "refused": 1}
_OUTAGES = [Outage.DOWN] * 4 + [Outage.BUSY, Outage.NEVER_REACHED]


def shown(work):
    """By position, the messages that a model call or a summary is sent."""
    selection, events = work.effect.selection, work.disk.events
    return selection.shown([message_of(events[seq - 1]) for seq in selection.seqs])[0]


def is_poisoned(messages):
    return any(POISON in text_of(message) for message in messages)


def at_once(coroutine):
    try:
        # There is no other task to give way to, however long this takes.
        with mock.patch.object(Pace, "is_due", lambda _: False):
            coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a simulated provider waited")


class Models:
    def __init__(self, world, *, troubled):
        self._world, self._chance = world, world.chance
        self.outages = {}  # by the message of each failure
        self._notes, self._last_flaw = "", None
        self.heal()
        if troubled:
            outages = [0, 0.3, 0.5] if world.kind == "summaries" else [0, 0.05, 0.2, 0.6]
            self._outage_rate = world.chance.choice(outages)
            self._flaw_rate = world.chance.choice([0, 0.1, 0.5, *[0.9] * (world.kind == "plain")])
            self._flaws = world.vary(_FLAWS)
            self._refusal_rate = world.chance.choice([0, 0.03, 0.15])

    def heal(self):
        self._outage_rate = self._flaw_rate = self._refusal_rate = 0

    def _maybe(self, rate):
        return self._chance.random() < rate

    def waste(self):
        """What tries that broke off have cost, if any did."""
        return [self._world.charge(output_tokens=2)] if self._maybe(self._outage_rate) else []

    def outage(self):
        if not self._maybe(self._outage_rate):
            return None
        error = ModelError(Code.UNAVAILABLE, OUTAGE, self._world.word())
        error.retry_delay = self._chance.choice([0, 0, 0, 5, 100, 1000])
        error.outage = self.outages[error.failure.message] = self._chance.choice(_OUTAGES)
        return error

    def spoil(self, reply, *, may_refuse=True):
        """Some cut text is left unmarked, since it may read like a whole answer."""
        # A turn fails only on the second flaw in a row, which chance alone seldom gives.
        again = self._last_flaw if self._flaw_rate and self._maybe(0.5) else None
        self._last_flaw = None
        if not (again or self._maybe(self._flaw_rate)):
            return reply
        flaw = self._last_flaw = again or self._world.pick(self._flaws)
        if flaw in ("empty", "all reasoning"):
            reply.text = self._chance.choice(["", " \n"])
        elif not reply.text.startswith("{"):
            reply.text += UNFINISHED
        if flaw == "refused" and may_refuse:
            reply.finish_reason = pb.FINISH_REASON_REFUSED
        elif flaw != "empty":
            reply.finish_reason = pb.FINISH_REASON_LENGTH
        return reply

    def refusal(self, work):
        """The outcome of a turn's request that the provider does not take, or None."""
        if is_poisoned(shown(work).values()):
            error = Rejected(Code.INVALID_ARGUMENT, "REJECTED", "in words that nobody knows")
        elif self._maybe(self._refusal_rate):
            error = PolicyStop(Code.PERMISSION_DENIED, "REFUSED", "against the rules")
        else:
            return None
        return self._inquire(work, Inquiry.after, error)

    def overflow(self, work):
        error = Overflow(Code.OUT_OF_RANGE, "OVERFLOW", "too large")
        error.window = self._chance.choice([0, 500])
        return self._inquire(work, Inquiry.after, error)

    def refusing(self, work, reply):
        return self._inquire(work, Inquiry.after_refusing, reply)

    def _inquire(self, work, method, cause):
        entries, bill = _entries(work), Bill(self.waste())
        inquiry = Inquiry(self, work.effect, work.effect.prompt, entries, bill)
        try:
            return at_once(method(inquiry, cause))
        except ModelError as error:
            return Failed.of(error, total_usage(bill))

    def summary(self, work, notes):
        async def entries(selection):
            return _entries(work), 0

        async def make_room(claim, seqs):
            pass

        history = SimpleNamespace(entries=entries, make_room=make_room)
        self._notes, scene = notes, SimpleNamespace(history=history, claim=None)
        return at_once(summary.summarise(self, work.effect, scene))

    # The server's code calls these, in the place of its own `Models`.

    async def accepts(self, prompt, model, bill, refusal=None, *, brief=True):
        if self._maybe(0.2) and (error := self.outage()):
            raise error
        if is_poisoned(entry.message for entry in prompt.entries):
            return False
        bill.append(self._world.charge(input_tokens=1))
        return True

    async def complete(self, prompt, sink, bill):
        """Only a summary's writer asks."""
        bill += self.waste()
        if error := self.outage():
            raise error
        reply = pb.AssistantMessage(text=self._notes, finish_reason=pb.FINISH_REASON_STOP)
        reply.usage.CopyFrom(self._world.charge(output_tokens=5))
        return self.spoil(reply)


def _entries(work):
    return {seq: Entry(message) for seq, message in shown(work).items()}
