"""The one tool that every agent under test has."""


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
