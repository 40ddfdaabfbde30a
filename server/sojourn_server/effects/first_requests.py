"""Says what an effect is about to send to a model, so that a crash cannot lose the record."""

from dataclasses import replace

from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.loops.planners import AskModelPlanner
from sojourn_server.core.sent import Sent
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.workflows.providers import CheckAnswer
from sojourn_server.effects import summary
from sojourn_server.models import Models
from sojourn_server.providers import Bindings

_UNREAD = "[not yet read]"


def first_request(
    models: Models, bindings: Bindings, session_key: int, effect: object
) -> Sent | None:
    if isinstance(effect, ModelCall):
        effect.prompt.cache_key = str(session_key)
        return models.first_request(effect.prompt)
    if isinstance(effect, AskModelPlanner):
        return models.first_request(effect.prompt)
    if isinstance(effect, Summarise) and (sent := models.first_request(summary.blank(effect))):
        sent.record.context_window = effect.stated_window
        return sent
    if isinstance(effect, CheckAnswer):
        assignment, unread = effect.answer.assignment, (pin.provider for pin in effect.evidence)
        assignment = replace(assignment, inputs=assignment.inputs | dict.fromkeys(unread, _UNREAD))
        prompt = bindings.judge_prompt(effect.pin, replace(effect.answer, assignment=assignment))
        return models.first_request(prompt) if prompt else None
    return None
