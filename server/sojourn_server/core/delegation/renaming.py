"""Gives an imported tree ids of its own, in every event that names one of its sessions.

The copy may stand beside its original. Since all of its history is renamed, no reader of a journal
has to know that the ids were ever others. Nothing that a user, a model or a tool said is changed.
"""

import contextlib
import hashlib
from collections.abc import Iterable

from google.protobuf.message import DecodeError, Message

from sojourn import v1 as pb
from sojourn_server.core.session import budgets
from sojourn_server.core.state import State

# Each holds a child's id, or a path of them that ends in the id of a wait or a call.
_NAMING = frozenset({"child_session_id", "child_session_ids", "wait_id"})
_WITH_PATH_AS_ID = pb.Wait, pb.PastCall


class Renaming:
    def __init__(self, old_top: str, new_top: str, salt: int) -> None:
        """The salt keeps each import's ids apart from those of any other, even one that failed."""
        self.present: set[str] = set()
        """The new ids."""
        self.new_budgets: set[str] = set()
        self._budgets: dict[str, str] = {}
        self._old_top, self._new_top, self._salt = old_top, new_top, salt

    def add(self, old_ids: Iterable[str]) -> None:
        self.present.update(map(self._derived, old_ids))

    def _derived(self, old_id: str) -> str:
        identity = f"{self._new_top}\0{self._salt}\0{old_id}"
        return f"child-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"

    def of(self, old_id: str) -> str:
        return new_id if (new_id := self._derived(old_id)) in self.present else old_id

    def note_budget(self, old_id: str, new_id: str, state: State) -> None:
        """A budget's id follows from its session's, and the sessions below know it by that."""
        if not state.budget_id:
            self.new_budgets.add(new := budgets.own_id(new_id, state))
            self._budgets[budgets.own_id(old_id, state)] = new

    def _path(self, path: str) -> str:
        return "/".join(map(self.of, path.split("/"))) if path else path

    def apply(self, message: Message) -> None:
        if not self.present:
            return
        for field, value in message.ListFields():
            name = field.name
            if name in _NAMING or (name == "id" and isinstance(message, _WITH_PATH_AS_ID)):
                if isinstance(value, str):
                    setattr(message, name, self._path(value))
                else:
                    value[:] = map(self._path, list(value))
            elif isinstance(value, Message):
                self.apply(value)
            elif field.message_type and not field.message_type.GetOptions().map_entry:
                for part in value:
                    self.apply(part)
        self._apply_to_rest(message)

    def _apply_to_rest(self, message: Message) -> None:
        match message:
            case pb.Parent() if self._old_top in message.ancestors:
                # The sessions above the exported one stay behind, but their levels still count.
                above = list(message.ancestors).index(self._old_top)
                below = [self.of(name) for name in message.ancestors[above + 1 :]]
                message.ancestors[:] = [self._new_top, *below]
                message.inherited_depth += above
            case pb.Restrictions():
                for old in list(message.budgets):
                    if (new := self._budgets.get(old, old)) != old:
                        message.budgets[new].CopyFrom(message.budgets[old])
                        del message.budgets[old]
            case pb.Report():
                ended = {self._path(name): how for name, how in message.ended_waits.items()}
                message.ended_waits.clear()
                message.ended_waits.update(ended)
            case pb.Order() if message.answer:
                with contextlib.suppress(DecodeError):
                    self.apply(sent := pb.Command.FromString(message.answer))
                    message.answer = sent.SerializeToString()
