"""Parts that pass from one generation of the config to the next, with their connections."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_T = TypeVar("_T")


@dataclass(slots=True)
class _Heirloom(Generic[_T]):
    settings: object
    part: _T | None = None
    owners: set[object] = field(default_factory=set)


class Heirlooms(Generic[_T]):
    """One generation's parts of one kind, by name. Each is made when it is first needed."""

    def __init__(self, settings: Mapping[str, object], earlier: "Heirlooms[_T] | None") -> None:
        """A part whose settings equal those in `earlier` is shared with it."""
        before = earlier.by_name if earlier else {}
        self.inherited: set[str] = {
            name for name in before.keys() & settings if before[name].settings == settings[name]
        }
        self.by_name: dict[str, _Heirloom[_T]] = {
            name: before[name] if name in self.inherited else _Heirloom(settings[name])
            for name in settings
        }

    def get(self, name: str, make: Callable[[], _T]) -> _T:
        if (heirloom := self.by_name[name]).part is None:
            heirloom.part = make()
        return heirloom.part

    def own(self) -> None:
        """From now on the parts stay open for this generation, whichever others end."""
        for heirloom in self.by_name.values():
            heirloom.owners.add(self)

    def disown(self) -> list[_T]:
        """Returns the parts that no generation owns any more, for the caller to close."""
        orphans = []
        for heirloom in self.by_name.values():
            heirloom.owners.discard(self)
            if heirloom.part is not None and not heirloom.owners:
                orphans.append(heirloom.part)
                heirloom.part = None
        return orphans
