"""Questions for the user, from the model's `ask_user` or from a tool that is running."""

from dataclasses import dataclass
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config import Agent
from sojourn_server.core import schemas, waits
from sojourn_server.core.calls import fold, results
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.draft import Draft
from sojourn_server.core.input import Input, Later, Request
from sojourn_server.core.state import State
from sojourn_server.core.turn import turns
from sojourn_server.core.waits import WAITS, WaitKind
from sojourn_server.errors import invalid
from sojourn_server.text import shorten

MAX_ANSWER_BYTES = 64 * 1024
MAX_QUESTION_CHARS = 8000
MAX_QUESTIONS_PER_CALL = 100
_NOT_ASKED = pb.WaitEnded(outcome=pb.WAIT_OUTCOME_WITHDRAWN)


def ask_for_model(draft: Draft, call: OpenCall) -> None:
    arguments = schemas.parse(call.call.arguments_json)
    _ask(draft, call, pb.QuestionWait(text=arguments["question"], choices=arguments.get("choices")))


def _ask(draft: Draft, call: OpenCall, question: pb.QuestionWait) -> None:
    # A reload can remove the agent of a tool that is running.
    agent = draft.policy.config.agents.get(draft.state.seen_by(call).agent.name) or Agent()
    seconds = agent.question_timeout
    reason = "the user must answer a question"
    wait = pb.Wait(reason=reason, question=question, expire_time=waits.expiry(draft, seconds))
    wait.question.call.CopyFrom(call.call)
    wait.question.text = shorten(question.text, MAX_QUESTION_CHARS)
    waits.start(draft, wait)


@command("chat", "user", starts=Starts.NOTHING, answers=("question",))
def answer(draft: Draft, body: pb.AnswerCommand) -> None:
    question = draft.state.waits[body.wait_id].question
    _check_answer(body, question)
    call = draft.state.call(question.call.id)
    outcome = pb.WAIT_OUTCOME_DENIED if body.decline else pb.WAIT_OUTCOME_SATISFIED
    draft.emit_for(call, pb.WaitEnded(wait_id=body.wait_id, outcome=outcome, answer=body.text))
    if call.started:
        # The tool that asked is still running, and is told by its `Ask`.
        return
    configured = draft.state.agent.name in draft.policy.config.agents
    if body.decline:
        results.close(draft, call, pb.TOOL_OUTCOME_DENIED, "The user declined to answer.")
    elif configured and not draft.policy.guarding_agents(draft.state):
        results.close(draft, call, pb.TOOL_OUTCOME_SUCCEEDED, body.text)
    else:
        # These are the user's words, so they go the way of a message, past the input guards.
        content = "The user has answered. Their message follows, unless a guard has left it out."
        results.close(draft, call, pb.TOOL_OUTCOME_SUCCEEDED, content)
        turns.steer_turn(draft, pb.Input(text=body.text), after_step=True)


def _check_answer(body: pb.AnswerCommand, question: pb.QuestionWait) -> None:
    if body.decline == bool(body.text.strip()):
        raise invalid("answer", "needs either text or decline")
    if len(body.text.encode()) > MAX_ANSWER_BYTES:
        raise invalid("answer.text", "is longer than 64 KiB")
    schema = "" if body.decline else question.schema_json
    if schema and (problem := schemas.problem_with(body.text, schema, formats=True)):
        raise invalid("answer.text", f"does not fit the question's schema: {problem}")


@dataclass(eq=False)
class Ask(Request[pb.WaitEnded]):
    """A question from the running tool that the event at `began` began.

    `number` counts its questions from 1, so that a repeat is not asked twice.
    """

    began: int
    number: int
    question: pb.QuestionWait

    def decide(self, draft: Draft) -> Any:
        if (call := _asker(draft.state, self.began)) and call.questions < self.number:
            schemas.check_schema("the question's schema", self.question.schema_json)
            if self.number > MAX_QUESTIONS_PER_CALL:
                raise invalid("a call", f"may ask at most {MAX_QUESTIONS_PER_CALL} questions")
            DropQuestion(self.began).decide(draft)
            _ask(draft, call, self.question)
        return _Awaited(self.began, self.number)


@dataclass(eq=False)
class DropQuestion(Input[None]):
    """The running tool no longer wants the answer to its question."""

    began: int

    def decide(self, draft: Draft) -> None:
        if wait_id := draft.state.asking.get(self.began):
            waits.withdraw(draft, wait_id)


@dataclass(slots=True)
class _Awaited(Later):
    began: int
    number: int

    def answer(self, draft: Draft) -> pb.WaitEnded | None:
        if (call := _asker(draft.state, self.began)) is None or call.questions > self.number:
            return _NOT_ASKED
        return None if call.question_id else call.answer


def _asker(state: State, began: int) -> OpenCall | None:
    event = state.effects.get(began)
    return state.call(event.tool_started.call.id) if event else None


def _started(state: State, wait: pb.Wait) -> None:
    if (call := state.call(wait.question.call.id)).tool_effect:
        assert not call.question_id, "two questions at once"
        state.asking[call.tool_effect] = call.question_id = wait.id
        call.questions += 1
    else:
        assert not (call.started or call.origin), "a question from a call that is not running"
        fold.hold_call(state, wait)


def _ended(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    if (call := state.call(wait.question.call.id)).wait_id == wait.id:
        fold.free_call(state, wait, ended)
    else:
        state.asking = {began: asked for began, asked in state.asking.items() if asked != wait.id}
        call.question_id, call.answer = "", ended


def _expired(draft: Draft, wait: pb.Wait) -> None:
    if not (call := draft.state.call(wait.question.call.id)).started:
        results.close(draft, call, pb.TOOL_OUTCOME_SKIPPED, "The user did not answer in time.")


WAITS["question"] = WaitKind("chat", _started, _ended, _expired)
