"""Notices a server that cuts an oversized input and answers as if it had read it all.

The only trace is the count of input tokens: it is too low for the text, or it has stopped
growing with the history. Both tests err towards trusting the server.
"""

import re
import zlib

from sojourn import v1 as pb
from sojourn_server.core.context.messages import text_of
from sojourn_server.core.context.prompt import Entry, Prompt
from sojourn_server.core.effects import Failed
from sojourn_server.errors import Code

# No model's window is smaller, so a lower count says that the server counts badly.
_SMALLEST_WINDOW = 1000
_NOISE_TOKENS = 50
_IDEOGRAPH = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


def check(prompt: Prompt, opening: object, reply: pb.AssistantMessage) -> Failed | None:
    """Fails a reply to a cut request, and stamps any other with what the next check needs.

    While `opening` stays the same, one request's history is the start of the next one's.
    """
    if reply.files_left_out or not _was_cut(prompt, opening, reply):
        return None
    seen = reply.usage.input_tokens
    message = (
        f"{reply.model} silently dropped part of its input and read only {seen} tokens: "
        "give it a larger window, and state that as context_window in the config"
    )
    failure = pb.Failure(code=Code.OUT_OF_RANGE, reason="CONTEXT_TRUNCATED", message=message)
    return Failed(failure, content_at_fault=True, overflow=True, window=seen)


def _was_cut(prompt: Prompt, opening: object, reply: pb.AssistantMessage) -> bool:
    seen = reply.usage.input_tokens
    if seen < _SMALLEST_WINDOW:
        return False
    digest = zlib.crc32(f"{opening} {reply.model} {prompt.instructions}".encode())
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
        # A smaller shortfall may come from a router's other chat template. A real cut adds up.
        if shortfall > max(_NOISE_TOKENS, seen // 100):
            if _stalled(prompt, seen):
                return True
            break
    if _on_plateau(prompt, reply):
        return True
    fewest = sum(map(_fewest_tokens, prompt.entries)) + _fewest(prompt.instructions)
    return seen < fewest * 0.9


def _on_plateau(prompt: Prompt, reply: pb.AssistantMessage) -> bool:
    """Dropped reasoning makes a count jump about. Only a cut holds it still, call after call."""
    seen, added, level = reply.usage.input_tokens, 0, 0
    for entry in reversed(prompt.entries):
        added += _fewest_tokens(entry)
        if isinstance(earlier := entry.message, pb.AssistantMessage):
            same = earlier.prefix_digest == reply.prefix_digest
            if not same or abs(earlier.usage.input_tokens - seen) > min(seen // 100, added // 4):
                return False
            if (level := level + 1) >= 2 and added > 2 * _NOISE_TOKENS:
                return _plausible(prompt, seen)
    return False


def _plausible(prompt: Prompt, seen: int) -> bool:
    """A count that the request is too small for is made up, and proves nothing."""
    messages = (entry.message for entry in prompt.entries)
    size = len(prompt.instructions) + sum(part.ByteSize() for part in (*prompt.tools, *messages))
    return seen < size // 2


def _stalled(prompt: Prompt, seen: int) -> bool:
    """Whether a count that has not grown can only mean a cut."""
    replies = (e.message for e in prompt.entries if isinstance(e.message, pb.AssistantMessage))
    # Providers drop old reasoning, which lowers the count with nothing lost.
    if any(
        reply.reasoning or reply.provider_state or "</think>" in reply.text for reply in replies
    ):
        return False
    return _plausible(prompt, seen)


def _fewest_tokens(entry: Entry) -> int:
    return _fewest(text_of(entry.message))


def _fewest(text: str) -> int:
    """No tokenizer needs fewer than about one token a word, or four ideographs."""
    words = min(len(text.split()), len(text) // 5)
    return words if text.isascii() else max(words, len(_IDEOGRAPH.findall(text)) // 4)
