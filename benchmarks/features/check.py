"""A workflow's check and a step that cost nothing of their own."""


async def passes(answer: object) -> bool:
    return True


async def length(item: dict[str, str]) -> int:
    return len(item)
