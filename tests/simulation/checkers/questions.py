"""A question is put once, and whoever asked it hears what the user said to that question."""

from sojourn import v1 as pb


class Questions:
    def __init__(self, session):
        self._open = {}  # by wait
        self._asked = set()
        self._ends = {}  # by the text of a running tool's question
        self._running = set()  # calls
        self._said = {}  # by call: the answer to `ask_user`, until the model is to get it
        self._steer = None

    def tool_started(self, event, body):
        self._running.add(body.call.id)

    def wait_started(self, event, body):
        if body.wait.HasField("question"):
            question = self._open[body.wait.id] = body.wait.question
            assert body.wait.HasField("expire_time"), "a question never expires"
            if question.call.id in self._running:
                assert question.text not in self._asked, "a question is put twice"
                self._asked.add(question.text)

    def wait_ended(self, event, body):
        if question := self._open.pop(body.wait_id, None):
            if question.call.id in self._running:
                self._ends[question.text] = body
            elif body.outcome == pb.WAIT_OUTCOME_SATISFIED:
                self._said[question.call.id] = body.answer

    def tool_finished(self, event, body):
        call_id = body.result.call_id
        if (said := self._said.pop(call_id, None)) and not body.result.content.endswith(said):
            self._steer = said

    def turn_steered(self, event, body):
        if body.input.text == self._steer:
            self._steer = None

    def session_forked(self, event, body):
        self._said, self._steer = {}, None

    def session_faulted(self, event, body):
        if body.dropped:
            self._open.clear()

    def told(self, asked, ended):
        never_put = pb.WaitEnded(outcome=pb.WAIT_OUTCOME_WITHDRAWN)
        own = self._ends.get(asked.question.text)
        assert ended in (never_put, own), "a tool hears another answer"

    def rested(self, state):
        assert not (self._said or self._steer), "an answer never reaches the model"
