"""How a benchmark tells the model what to say: a message carries the script of its replies.

The Nth reply after the message follows step N. A step has any of:

    tokens   how many text chunks ("w0 ", "w1 ", ...)
    gap_ms   the pause between chunks
    stamped  each chunk is the monotonic time at which it was sent, instead of a word
    text     one more chunk, which is this text `times` over
    calls    [{"name": ..., "arguments": {...}}], each of which can have `times` too
    label    the key under which GET /hangups gives the time at which the caller left
"""

import json
from collections.abc import Iterator
from typing import Any

Step = dict[str, Any]
Script = list[Step]

MARK = "#script "
CHAT: Script = [{"tokens": 50}]


def message(script: Script, text: str = "hi") -> str:
    # A script may hold a subagent's message, whose mark must not pass for this one's.
    return f"{text} {MARK}" + json.dumps(script).replace("#", "\\u0023")


def calling(tool: str, count: int = 1) -> Script:
    """A reply with `count` calls, and then an ordinary one."""
    calls = [{"name": tool, "arguments": {"a": 1 + index, "b": 2}} for index in range(count)]
    return [{"calls": calls}, *CHAT]


def words(step: Step) -> Iterator[str]:
    return (f"w{index} " for index in range(step.get("tokens", 0)))


def check_reply(text: str, script: Script) -> None:
    """`text` is the last reply, or all the replies of the turn."""
    replies = ["".join(words(step)) for step in script]
    if text not in (replies[-1], "".join(replies)):
        raise AssertionError(f"the reply is not the scripted one: {text[:200]!r}")
