"""Keeps the cycle collector's pauses short, in a process that is the server's own.

Python collects when objects have grown in number. Where thousands of turns come and go, that number
stands still while all of them are replaced, and the next collection has to walk them all at once.
"""

import asyncio
import gc
import sys
from time import thread_time

_THRESHOLDS = 10_000, 1
_LOOK_EVERY = 0.1
_WORK_BETWEEN = 0.03
"""So many seconds of the loop's CPU make no more young objects than a few milliseconds can walk."""
_CROWD_BLOCKS = 250_000
# A full collection follows so many young ones. It is put off in a crowd, where it would be long.
_FULL_AFTER, _FULL_IN_CROWD_AFTER = 100, 1200


def tune() -> None:
    # What is loaded by now stays, so the collector need not walk it again and again.
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS, _FULL_AFTER)


async def keep_young_few() -> None:
    least, looked = sys.getallocatedblocks(), thread_time()
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        if thread_time() - looked >= _WORK_BETWEEN:
            look(is_crowded=sys.getallocatedblocks() - least > _CROWD_BLOCKS)
            looked = thread_time()


def look(*, is_crowded: bool) -> None:
    gc.set_threshold(*_THRESHOLDS, most := _FULL_IN_CROWD_AFTER if is_crowded else _FULL_AFTER)
    if is_crowded:
        gc.collect(2 if gc.get_count()[2] >= most else 1)
