"""Says what an effect is about to send to a model, so that a crash cannot lose the record."""

from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.loops.planners import AskModelPlanner
from sojourn_server.core.sent import Sent
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.effects import summary
from sojourn_server.models import Models


def first_request(models: Models, session_key: int, effect: object) -> Sent | None:
    """A judge has none, since its request depends on evidence that is yet to be read."""
    if isinstance(effect, ModelCall):
        effect.prompt.cache_key = str(session_key)
        return models.first_request(effect.prompt)
    if isinstance(effect, AskModelPlanner):
        return models.first_request(effect.prompt)
    if isinstance(effect, Summarise) and (sent := models.first_request(summary.blank(effect))):
        sent.record.context_window = effect.stated_window
        return sent
    return None
