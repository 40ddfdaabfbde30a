"""Messages and files that are large, and within the limits."""

import asyncio
import random

from benchmarks.abuse.caller import Caller, outcome, outcomes
from benchmarks.abuse.case import begin, case
from sojourn import v1 as pb

SIZE = 30_000_000


def image(seed: int = 0, size: int = SIZE) -> dict[str, object]:
    data = b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(size)
    return {"media_type": "image/png", "data": data}


def archive(seed: int = 0, size: int = SIZE) -> dict[str, object]:
    return {"media_type": "application/zip", "data": random.Random(seed).randbytes(size)}


@case()
async def large_text(abuser: Caller) -> str:
    """A message of 30 MB"""
    return await outcome(abuser.turn("word " * (SIZE // 5)))


@case()
async def large_image(abuser: Caller) -> str:
    """An image of 30 MB"""
    return await outcome(abuser.turn(files=[image()]))


@case()
async def large_file(abuser: Caller) -> str:
    """A text file of 30 MB, in UTF-16"""
    data = ("wörd\r\n" * (SIZE // 12)).encode("utf-16")
    return await outcome(abuser.turn(files=[{"media_type": "text/plain", "data": data}]))


@case()
async def twelve_images(abuser: Caller) -> str:
    """12 images of 30 MB at once"""
    images = [image(seed) for seed in range(12)]
    return await outcomes(abuser.turn(files=[each]) for each in images)


@case()
async def large_submits(abuser: Caller) -> str:
    """50 `Submit` calls of 30 MB at once"""
    await abuser.CreateSession(session_id="s")
    send = {"input": {"attachments": [archive()]}}
    body = pb.SubmitRequest(session_id="s", command={"send": send}).SerializeToString()
    return await outcomes(abuser.raw("Submit", body) for _ in range(50))


@case()
async def stalled_readers(abuser: Caller) -> str:
    """50 readers of a 30 MB blob, which stall"""
    sent = await abuser.turn(session_id="s", files=[archive()])
    blob_id = sent.turn.input.attachments[0].blob_id
    begin()
    slow = Caller(abuser.address, "abuser", ("grpc.http2.bdp_probe", 0))
    readers = [slow.ReadBlob(session_id="s", blob_id=blob_id) for _ in range(50)]
    await asyncio.sleep(5)
    return f"{sum(not reader.done() for reader in readers)} stay open"


@case()
async def blob_named_often(abuser: Caller) -> str:
    """One 30 MB blob, named in 100 queued turns"""
    sent = await abuser.turn(session_id="s", files=[archive()])
    named = {"media_type": "image/png", "blob_id": sent.turn.input.attachments[0].blob_id}
    begin()
    message = {"input": {"text": "hi", "attachments": [named]}}
    got = await outcomes(abuser.submit("s", send=message) for _ in range(100))
    await asyncio.sleep(3)
    return got
