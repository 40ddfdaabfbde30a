"""Notices a server that cuts an oversized input and answers as if it had read it all.

The only trace is the count of input tokens: it is too low for the text, or it has stopped
growing with the history. Both tests err towards trusting the server.
"""

import zlib

from sojourn import v1 as pb
from sojourn_server.core.context import text_of
from sojourn_server.models import Entry, Prompt

# No model's window is smaller, so a lower count says that the server counts badly.
_SMALLEST_WINDOW = 1000


def detect(prompt: Prompt, reply: pb.AssistantMessage) -> bool:
    """Also stamps the reply with what the next call needs for the comparison."""
    seen = reply.usage.input_tokens
    if seen < _SMALLEST_WINDOW or not prompt.entries:
        return False
    opening = [prompt.instructions, prompt.output_schema_json, text_of(prompt.entries[0].message)]
    opening += [tool.SerializeToString().hex() for tool in prompt.tools]
    reply.prefix_digest = zlib.crc32("\0".join([reply.model, *opening]).encode())
    added = 0
    for entry in reversed(prompt.entries):
        added += _fewest_tokens(entry)
        earlier = entry.message
        if isinstance(earlier, pb.AssistantMessage) and earlier.usage.input_tokens:
            if earlier.prefix_digest != reply.prefix_digest:
                break
            if seen >= earlier.usage.input_tokens + max(1, added // 2):
                return False
            if _stalled(prompt, seen):
                return True
            break
    fewest = sum(map(_fewest_tokens, prompt.entries)) + _fewest(prompt.instructions)
    return seen < fewest * 0.9


def _stalled(prompt: Prompt, seen: int) -> bool:
    """Whether a count that has not grown can only mean a cut."""
    size = len(prompt.instructions) + sum(tool.ByteSize() for tool in prompt.tools)
    for entry in prompt.entries:
        message = entry.message
        # Providers drop old reasoning, which lowers the count with nothing lost.
        if isinstance(message, pb.AssistantMessage) and (
            message.reasoning or message.provider_state or "</think>" in message.text
        ):
            return False
        size += message.ByteSize()
    return seen < size // 2  # a count above that is made up


def _fewest_tokens(entry: Entry) -> int:
    return _fewest(text_of(entry.message))


def _fewest(text: str) -> int:
    """No tokenizer needs fewer than about one token a word."""
    return min(len(text.split()), len(text) // 5)
