"""What the tests of tools, reviews and guards share."""

from sojourn import v1 as pb
from tests.harness import command


def with_tools(*functions, agent=None, **settings):
    """A config whose default agent has these functions as tools, each with these settings."""
    tools = {function.__name__: {"python": function, **settings} for function in functions}
    return {"tools": tools, "agents": {"default": {"tools": list(tools), **(agent or {})}}}


def with_agent(**settings):
    return {"agents": {"default": settings}}


def refunds():
    """A tool, and the amounts that it has paid."""
    paid = []

    def refund(amount: int) -> str:
        """Pays money back."""
        paid.append(amount)
        return f"Refunded {amount}."

    return refund, paid


def approve(wait, **fields):
    return command(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE, **fields})


def deny(wait, **fields):
    return command(review={"wait_id": wait.id, "decision": pb.DECISION_DENY, **fields})


def give(wait, content, **fields):
    return command(tool_result={"wait_id": wait.id, "content": content, **fields})


async def results(client):
    return [e.tool_finished.result for e in await client.events() if e.HasField("tool_finished")]


async def outcomes(client):
    """Such as ["SUCCEEDED", "DENIED"], in the order in which the calls ended."""
    names = [pb.ToolOutcome.Name(result.outcome) for result in await results(client)]
    return [name.removeprefix("TOOL_OUTCOME_") for name in names]


async def ended(client):
    """The result of the last turn, once the session has none left."""
    return (await client.until(lambda s: not s.active_turn and not s.queued_turns)).last_result


async def waits(client):
    return (await client.until(lambda s: s.status == pb.SESSION_STATUS_WAITING)).waits


def shown(model):
    """The results of its calls, as the model last got them."""
    return [result.text for result in model.requests[-1].results]
