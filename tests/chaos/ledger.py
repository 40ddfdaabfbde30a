"""The counting tool. Its file outlives the server that is killed."""

import asyncio
import os
import random
from pathlib import Path


async def count(token: str) -> str:
    """Counts once."""
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(token + "\n")
    await asyncio.sleep(random.uniform(0, 0.1))  # so that faults fall between effect and result
    return token
