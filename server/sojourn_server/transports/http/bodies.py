"""Reads the headers that the API knows, and the body of a request that has been admitted."""

import asyncio

from aiohttp import web

from sojourn_server.clock import Pace
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import COPIES, MIB, SMALL, Claim, Pool
from sojourn_server.transports.http.connections import note_read
from sojourn_server.transports.http.refusals import Misfit
from sojourn_server.transports.peers import PASSED_ON

PATIENCE = 30.0
"""A body has this many seconds to arrive, and one more for each `_BYTES_PER_SECOND` that it has."""
_BYTES_PER_SECOND = 16 * 1024


def known_headers(request: web.BaseRequest) -> dict[str, str]:
    """Others are left out, as is a value that gRPC could not carry to another node."""
    given = ((name, request.headers.get(name, "")) for name in PASSED_ON)
    return {name: value for name, value in given if value.isascii() and value.isprintable()}


def require_post(request: web.BaseRequest, *media_types: str) -> str:
    """Gives the body's type. No form can send these, so another site's page must ask first."""
    if request.method != "POST":
        raise Misfit(405, "use POST", Allow="POST")
    media_type = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if media_type not in media_types:
        accepted = {"Accept-Post": ", ".join(media_types)}
        raise Misfit(415, f"the Content-Type must be {' or '.join(media_types)}", **accepted)
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise compressed()
    return media_type


def compressed() -> Fault:
    return Fault(Code.UNIMPLEMENTED, "UNIMPLEMENTED", "a request must not be compressed")


async def read(request: web.BaseRequest, most: int, arrivals: Pool, claim: Claim) -> bytes:
    """`claim` then holds the room that the request needs on its way to the store."""
    if (request.content_length or 0) > most:
        raise _too_large(most)
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    pieces: list[bytes] = []
    if (size := await _read_up_to(request, SMALL, pieces)) <= SMALL:
        claim.set(size * COPIES)
        return b"".join(pieces)
    with arrivals.claim(claim.tenant) as arriving:
        await arriving.need(request.content_length or most, "so large a request")
        if (size := size + await _read_up_to(request, most - size, pieces)) > most:
            raise _too_large(most)
        arriving.set(size)
        await claim.need(size * COPIES, "so large a request")
    return b"".join(pieces)


async def _read_up_to(request: web.BaseRequest, most: int, pieces: list[bytes]) -> int:
    """Adds pieces until the body ends or they exceed `most` bytes, and gives their size."""
    body, size = request.content, 0
    if body.is_eof() and not body.exception():
        pieces.append(piece := body.read_nowait())
        note_read(request, len(piece))
        return len(piece)
    due, pace = asyncio.get_running_loop().time() + PATIENCE, Pace()
    # A client may send a byte at a time, and each piece costs far more than a byte to keep.
    small = bytearray()
    try:
        while size <= most:
            async with asyncio.timeout_at(due + size / _BYTES_PER_SECOND):
                if not (piece := await body.readany()):
                    break
            note_read(request, len(piece))
            size += len(piece)
            small += piece
            if len(small) >= SMALL:
                pieces.append(bytes(small))
                small.clear()
            await pace.breathe()
    except TimeoutError:
        raise Misfit(408, "the request's body came too slowly") from None
    except web.RequestPayloadError:
        raise Misfit(400, "the request's body is cut short or malformed") from None
    pieces.append(bytes(small))
    return size


def _too_large(most: int) -> Fault:
    message = f"a request of this content type may have {most // MIB} MiB"
    return Fault(Code.RESOURCE_EXHAUSTED, "TOO_LARGE", message)
