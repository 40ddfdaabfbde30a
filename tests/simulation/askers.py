"""Running tools that put questions to the user."""

from sojourn import v1 as pb
from sojourn_server.core.calls.questions import Ask, DropQuestion
from sojourn_server.errors import Fault
from tests.simulation.configs import NUMBER_SCHEMA


class Askers:
    def __init__(self, world, rate):
        self._world, self._chance = world, world.chance
        self.rate = rate

    def keeps_going(self, session, work):
        """Whether the effect asks or waits for an answer, and so does not end yet."""
        if not (self.rate and work.kind == "tool_started" and work.effect.can_ask):
            return False
        waiting = work.question in session.callers
        if waiting and self._chance.random() < 0.7:
            return True
        if self._chance.random() >= self.rate:
            return False
        if waiting and self._chance.random() < 0.5:
            session.post(DropQuestion(work.began.seq))
            return True
        if waiting:
            self._world.trace.append("a tool gives up on its question, and asks another")
        number = work.question.number + 1 if work.question else 1
        schema = self._chance.choice(["", NUMBER_SCHEMA])
        question = pb.QuestionWait(text=self._world.word(), schema_json=schema)
        self._post(session, work, Ask(work.began.seq, number, question))
        return True

    def _post(self, session, work, asked):
        def answered(answer):
            if not isinstance(answer, Fault):
                self._world.trace.append(f"a tool hears {pb.WaitOutcome.Name(answer.outcome)}")
                session.checkers.tell("told", asked, answer)
            elif answer.reason == "STORE_UNAVAILABLE" and work.question is asked:
                self._world.trace.append("a tool repeats its question")
                self._post(session, work, Ask(asked.began, asked.number, asked.question))

        work.question = asked
        session.post(asked, answered)
