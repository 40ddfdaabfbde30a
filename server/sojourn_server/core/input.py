"""What every input to the machine is. `inputs.py` and the features have the inputs themselves."""

from typing import Any, ClassVar, Generic, TypeVar

from sojourn_server.core.draft import Draft
from sojourn_server.core.facts import Lookup

_A = TypeVar("_A", covariant=True)


class Input(Generic[_A]):
    """An input whose answer has the type `_A`. Unless it is a `Request`, it is the server's own."""

    refusable: ClassVar[bool] = False
    adopts: ClassVar[bool] = False
    """Whether it is the first input to a copy of another session's journal."""

    @property
    def creates(self) -> bool:
        """Whether it can be decided where the session does not exist yet."""
        return False

    @property
    def vital(self) -> bool:
        """Whether work must be ended, if a bug keeps this input from being decided."""
        return not self.refusable

    def look_up(self, lookup: Lookup) -> None:
        """Adds what its decision must know."""

    def decide(self, draft: Draft) -> _A:
        raise NotImplementedError


class Request(Input[_A]):
    """An input from a client or another session, which a Fault refuses."""

    refusable = True


class Later:
    """What a decision returns where a later round will know the answer."""

    __slots__ = ()

    def answer(self, draft: Draft) -> Any:
        """The answer or the Fault, once this round has made it known, and until then None."""
        raise NotImplementedError
