"""Asks a loop's planner what follows."""

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core.effects import Failed
from sojourn_server.core.loops import planners
from sojourn_server.effects.code import HOOK_TIMEOUT, UserCode
from sojourn_server.effects.scene import Scene
from sojourn_server.hooks import Plan
from sojourn_server.models import ModelError, Models, Unseen
from sojourn_server.models.tabs import TAB
from sojourn_server.text import valid
from sojourn_server.tools import FunctionFailed


async def ask_function(code: UserCode, ask: planners.AskPlanner, scene: Scene) -> pb.Plan:
    planner = code.planners[ask.name]
    try:
        plan = await planner(ask.iteration, context=ask.context, timeout=HOOK_TIMEOUT)
        if not isinstance(plan, Plan):
            raise TypeError(f"it returned {type(plan).__name__}, not a Plan")
        if plan.usage is not None:
            if not isinstance(plan.usage, pb.Usage):
                raise TypeError(f"its usage is {type(plan.usage).__name__}, not a sojourn.v1.Usage")
            # This comes first, since a plan that cannot be stored has been paid for all the same.
            if tab := TAB.get():
                tab.add(plan.usage)
        return planners.stored_plan(plan, ask.iteration.state, now_ms())
    except (FunctionFailed, TypeError, ValueError, OverflowError, RecursionError) as error:
        problem = f"the planner {ask.name!r} failed: {valid(str(error))}"
        raise planners.planner_failed(problem) from None


async def ask_model(models: Models, ask: planners.AskModelPlanner, _: Scene) -> pb.Plan | Failed:
    try:
        reply = await models.complete(ask.prompt, Unseen())
    except ModelError as error:
        return Failed.of(error)
    return ask.read(reply, now_ms())
