"""The config that the fixtures were written under. Their sessions name all of it, so only add."""

import asyncio

from sojourn_server import Block, Image, Plan, Review
from sojourn_server.providers import Fail, Pass, Value

PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def refund(amount: int) -> str:
    """Pays an amount back."""
    return f"Refunded {amount}."


def refund_one(item: int) -> str:
    return refund(item)


def report() -> str:
    """Gives more text than the model is shown."""
    return "All is well.\n" * 4000


def chart() -> Image:
    """Draws a chart."""
    return Image(PICTURE, "image/png")


def repay(amount: int) -> str:
    """Pays an amount back, in the background."""
    return f"Repaid {amount}."


async def crawl() -> None:
    """Runs in the background until it is stopped."""
    await asyncio.Event().wait()


def screen(text):
    if "forbidden" in text:
        return Block("it is forbidden")
    return Review("it is doubtful") if "doubtful" in text else None


def patient(iteration):
    if iteration.wake.signal.key == "outage":
        raise RuntimeError("no plan")
    return Plan("not yet", signal="deployed", state={"seen": iteration.number})


def brief(answer, words=3):
    return Pass() if len(answer.value.split()) <= words else Fail("Use fewer words.")


def notes(assignment):
    return Value("It is faster.", detail="the notes", immutable=True)


CONFIG = {
    # A fixture stays as it was written until a test acts on it, however old it is.
    "scheduler": False,
    "recover": False,
    "agents": {
        "default": {"instructions": "Be brief.", "tools": ["refund", "report", "chart"]},
        "guarded": {"input_guards": [screen], "output_guards": [screen]},
        "attentive": {"memory": "session"},
        "personal": {"memory": "metadata.user"},
        "lead": {"subagents": ["clerk"], "handoffs": ["default"]},
        "clerk": {"tools": ["refund"]},
        "busy": {"tools": ["repay", "crawl"]},
        # This is the longest that a fixture's question can wait.
        "curious": {"tools": ["ask_user"], "question_timeout": 10 * 365 * 86_400},
        "cashier": {"tools": ["shop"]},
    },
    "tools": {
        "refund": {"python": refund, "review": "always"},
        "report": {"python": report},
        "chart": {"python": chart},
        "repay": {"python": repay, "review": "always", "background": True},
        "crawl": {"python": crawl, "background": True},
    },
    "workers": {"shop": {"lease": 2, "on_crash": "retry"}},
    "planners": {"patient": {"python": patient}},
    "checks": {"brief": {"python": brief}, "editor": {"approval": "Publish this?"}},
    "evidence": {"notes": {"python": notes}},
    "workflows": {
        "announce": {
            "steps": {
                "draft": {
                    "participant": "clerk",
                    "task": "Announce the release.",
                    "inputs": {"version": "input.version", "notes": "evidence.notes"},
                    "checks": ["brief", "editor"],
                }
            }
        },
        "repay": {
            "steps": {
                "each": {"python": refund_one, "for_each": "input.amounts"},
                "tell": {"participant": "clerk", "task": "Tell them.", "when": "input.tell"},
            }
        },
    },
}
