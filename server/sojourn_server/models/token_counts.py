"""The arithmetic of noticing a server that cuts an oversized input and answers as usual.

A count of input tokens proves nothing alone, since providers count in too many ways. So a probe
repeats the request behind padding. A server that has read it all counts the padding too, and one
that is already cutting has no room for it. `truncation.py` sends the probes.
"""

import string
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.core.context.messages import may_be_media, shown_files, words_of
from sojourn_server.core.context.prompt import Entry, Prompt
from sojourn_server.core.context.standing import Instructions, ToolList
from sojourn_server.models.evidence import PROBE_TOKENS
from sojourn_server.slices import in_pieces, pause, sliced

SMALLEST_WINDOW = 1000
"""No model's window is smaller, so a smaller request needs no check."""
NOISE_TOKENS = 16
"""A count moves this much with the place of a cut."""
PROBE_MARK = "Ignore this padding, which measures the context window."

_FIRST_PIECE_TOKENS = 8
_FILE_TOKENS = 1500
_PIECE_CHARS = 2**17
_LETTERS = (string.ascii_letters + " ").encode()
_NOT_ASCII = bytes(range(128, 256))


def stamp(prompt: Prompt, reply: pb.AssistantMessage) -> None:
    """While the stamp stays the same, one request is the start of the next."""
    standing, rest = prompt.split_instructions()
    sums = standing.made(_sum_of_text), prompt.tool_list.made(_sum_of_tools)
    start = f"{prompt.opening} {reply.model} {sums} {rest}".encode(errors="replace")
    reply.prefix_digest = zlib.crc32(prompt.profile.SerializeToString(), zlib.crc32(start))


def _sum_of_text(instructions: Instructions) -> int:
    return zlib.crc32(instructions.text.encode(errors="replace"))


def _sum_of_tools(tools: ToolList) -> int:
    return zlib.crc32(b"".join([tool.SerializeToString() for tool in tools]))


def most_tokens(prompt: Prompt, reply: pb.AssistantMessage | None = None) -> int:
    """Estimates the request's size, erring high. With a reply, it builds on an earlier count."""
    size = 0
    for entry in reversed(prompt.entries):
        size += entry.most_tokens or _measure(entry)
        if reply and isinstance(message := entry.message, pb.AssistantMessage):
            # A count that has not grown may leave out what is cached, and is no measure of size.
            grown = SMALLEST_WINDOW <= message.usage.input_tokens < reply.usage.input_tokens
            if grown and message.prefix_digest == reply.prefix_digest:
                return size + message.usage.input_tokens
    standing, rest = prompt.split_instructions()
    size += prompt.tool_list.made(_most_of_tools) + standing.made(_most_of_text)
    return size + _most(rest) if rest else size


def _most_of_tools(tools: ToolList) -> int:
    return sum([_most(tool.description + tool.parameters_json) + 8 for tool in tools])


def _most_of_text(instructions: Instructions) -> int:
    return _most(instructions.text)


async def most_tokens_in_slices(prompt: Prompt, reply: pb.AssistantMessage | None = None) -> int:
    """Most requests add only a few short messages, which are not worth slicing."""
    size = 0
    for entry in reversed(prompt.entries):
        if entry.most_tokens:
            break
        if (size := size + entry.message.ByteSize()) > _PIECE_CHARS:
            return await sliced(most_tokens, prompt, reply)
    return most_tokens(prompt, reply)


def tokens_per_character(sample: str) -> float:
    """Estimates that of a text from a part of it. With no part, it is taken for JSON."""
    return max(_most(sample), 1) / len(sample) if sample else 1 / 3


def falls_short(prompt: Prompt, reply: pb.AssistantMessage) -> bool:
    """Whether the count is too low for the request's words, or stood still while they grew."""
    seen, least = reply.usage.input_tokens, 0
    if seen < SMALLEST_WINDOW:
        return False
    for entry in reversed(prompt.entries):
        least += _least(words_of(message := entry.message))
        if isinstance(message, pb.AssistantMessage) and least > 4 * NOISE_TOKENS:
            still = abs(message.usage.input_tokens - seen) <= NOISE_TOKENS
            if still and message.prefix_digest == reply.prefix_digest:
                return True
    return least + _least(prompt.instructions) > seen


def _least(text: str) -> int:
    """Every word takes a token, and so do eight characters of any script that has no spaces."""
    words, unspaced, in_word = 0, 0, False
    for piece in in_pieces(text, _PIECE_CHARS):
        words += len(piece.split()) - (in_word and not piece[0].isspace())
        unspaced += len(piece) - len(piece.encode("ascii", "ignore"))
        in_word = not piece[-1].isspace()
    return max(words, unspaced // 8)


def _measure(entry: Entry) -> int:
    pause()
    message = entry.message
    reasoning = message.reasoning if isinstance(message, pb.AssistantMessage) else ""
    entry.most_tokens = _most(words_of(message) + reasoning) + 4
    entry.most_tokens += _FILE_TOKENS * sum(map(may_be_media, shown_files(message)))
    return entry.most_tokens


def _most(text: str) -> int:
    """Some tokenizers spend a token on each digit and each sign."""
    if len(text) > _PIECE_CHARS:
        return sum(map(_most, in_pieces(text, _PIECE_CHARS)))
    data = text.encode(errors="replace")
    others = data.translate(None, _LETTERS)
    signs = len(others.translate(None, _NOT_ASCII))
    return (len(data) - len(others)) * 2 // 7 + (len(others) - signs) // 2 + signs


def padded(prompt: Prompt, model: str, tokens: int, nonce: str) -> Prompt:
    """The request behind about so many tokens. The nonce keeps them out of any cache."""
    (profile := pb.Profile()).CopyFrom(prompt.profile)
    profile.model, profile.max_output_tokens = model, PROBE_TOKENS
    entries = [*_padding(tokens, nonce), *prompt.entries]
    return replace(prompt, profile=profile, entries=entries, fallback_models=(), is_probe=True)


def trivial(prompt: Prompt) -> Prompt:
    """A request of the same caller's that holds next to nothing."""
    entries = [Entry(pb.Input(text=PROBE_MARK))]
    return Prompt(pb.Profile(), "", entries, context=prompt.context)


def parts(prompt: Prompt, window: int) -> Iterator[Prompt]:
    """The request's tools and its words, in trivial requests that each fit the window."""
    if prompt.tools:
        yield replace(trivial(prompt), tools=prompt.tools)
    text = " ".join([prompt.instructions, *(words_of(entry.message) for entry in prompt.entries)])
    data = text.encode(errors="replace")
    for start in range(0, len(data), window):
        piece = data[start : start + window].decode(errors="ignore")
        yield replace(trivial(prompt), entries=[Entry(pb.Input(text=f"{PROBE_MARK} {piece}"))])


def _padding(tokens: int, nonce: str) -> Sequence[Entry]:
    """Some servers drop whole messages, so the pieces are small where they meet the request."""
    entries: list[Entry] = []
    size = 0
    while size < tokens:
        words = min(tokens - size, max(_FIRST_PIECE_TOKENS, size // 8))
        size += words
        # The first piece is the only one that must fit in very little room.
        text = f"{nonce} {PROBE_MARK if len(entries) == 2 else ''}{' word' * words}"
        entries += Entry(pb.AssistantMessage(text="Yes.")), Entry(pb.Input(text=text))
    return entries[::-1]
