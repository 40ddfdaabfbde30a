"""Tells a repeat of a command from another use of its id."""

from sojourn import v1 as pb
from sojourn.text import HIDDEN
from sojourn_server.core.units import digest

REDACTED_DIGEST = b"redacted"
"""What stands for the digest of a redacted request. Its id alone then tells a repeat."""
# Without its last byte, the UTF-16 mark is found in either byte order.
_MARKS = (HIDDEN.encode(), HIDDEN.encode("utf-16-le")[:-1])


def digest_of(sent: pb.Command) -> bytes:
    """A result's digest is that of its frame, and then of the whole unless a secret was removed."""
    if not sent.HasField("tool_result"):
        return digest(sent)
    given = sent.tool_result
    bare = pb.ToolResultCommand(wait_id=given.wait_id, is_error=given.is_error)
    frame, written = digest(pb.Command(id=sent.id, tool_result=bare)), given.SerializeToString()
    return frame if any(mark in written for mark in _MARKS) else frame + digest(sent)


def is_repeat(sent: pb.Command, first_digest: bytes) -> bool:
    """Which secrets can be removed from a result depends on when it comes.

    So where one was removed from either copy, their content is not compared. A digest of the
    content as it was sent would let a short secret be guessed from the journal.
    """
    own = digest_of(sent)
    if first_digest and (own.startswith(first_digest) or first_digest.startswith(own)):
        return True
    # The first release kept only the digest of the whole.
    return matches(digest(sent), first_digest)


def matches(sent_digest: bytes, first_digest: bytes) -> bool:
    return first_digest in (sent_digest, REDACTED_DIGEST)
