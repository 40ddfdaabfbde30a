"""How a long job says how far it has come."""

from collections.abc import Callable
from contextlib import AbstractContextManager

Advance = Callable[[int], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a stage's name and its size, and lasts as long as the stage."""
