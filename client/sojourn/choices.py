"""A question's choices as a person reads and picks them."""

from collections.abc import Sequence


def choice_lines(choices: Sequence[str]) -> list[str]:
    if not _can_number(choices):
        return [f"- {choice}" for choice in choices]
    return [f"{number}. {choice}" for number, choice in enumerate(choices, 1)]


def chosen(choices: Sequence[str], line: str) -> str:
    """Returns the choice that has this number, or else the line."""
    numbered = enumerate(choices if _can_number(choices) else (), 1)
    return {str(number): choice for number, choice in numbered}.get(line.strip(), line)


def _can_number(choices: Sequence[str]) -> bool:
    """Among the choices 2, 3 and 4, a typed 2 must not mean the second."""
    return not any(choice.strip().isdecimal() for choice in choices)
