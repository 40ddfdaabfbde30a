"""A workflow's check that costs nothing of its own."""


async def passes(answer: object) -> bool:
    return True
