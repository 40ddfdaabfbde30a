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
_NOISE_TOKENS = 50


def detect(prompt: Prompt, first_seq: int, reply: pb.AssistantMessage) -> bool:
    """Also stamps the reply with what the next call needs for the comparison."""
    seen = reply.usage.input_tokens
    if seen < _SMALLEST_WINDOW:
        return False
    digest = zlib.crc32(f"{first_seq} {reply.model} {prompt.instructions}".encode())
    for part in (prompt.profile, *prompt.tools):
        digest = zlib.crc32(part.SerializeToString(), digest)
    reply.prefix_digest, added = digest, 0
    for entry in reversed(prompt.entries):
        added += _fewest_tokens(entry)
        earlier = entry.message
        if not isinstance(earlier, pb.AssistantMessage) or not earlier.usage.input_tokens:
            continue
        if earlier.prefix_digest != digest:
            break
        shortfall = earlier.usage.input_tokens + added // 2 - seen
        if shortfall < 0:
            return False
        # A smaller one may be a router's other chat template. If it is a cut, it adds up.
        if shortfall > max(_NOISE_TOKENS, seen // 100):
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
