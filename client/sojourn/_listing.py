"""The filters and pages of a listing of sessions."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from sojourn import v1 as pb
from sojourn._errors import invalid
from sojourn._messages import build

_ORDERS = {
    None: pb.SESSION_ORDER_UNSPECIFIED,
    "creation": pb.SESSION_ORDER_CREATION,
    "activity": pb.SESSION_ORDER_ACTIVITY,
}


class ListOptions(TypedDict, total=False):
    status: pb.SessionStatus.ValueType
    metadata: Mapping[str, str] | None
    with_loops: bool
    workflows: bool
    parent: str | None
    owner: str | None
    agent: str | None
    order: Literal["creation", "activity"] | None
    full: bool


@dataclasses.dataclass(frozen=True, slots=True)
class SessionPage:
    sessions: list[pb.Session]
    next_page_token: str
    """Leads to the next page, from any process. It is empty on the last."""


def list_request(options: ListOptions) -> pb.ListSessionsRequest:
    for name in options.keys() - ListOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    # An empty value would pass for no filter, and list everyone's sessions.
    for name, what in (("parent", "a parent's id"), ("owner", "an owner"), ("agent", "an agent")):
        if options.get(name) == "":
            raise invalid(f"{what} cannot be empty: leave it out for all sessions")
    if (order := options.get("order")) not in _ORDERS:
        raise invalid('order must be "creation" or "activity"')
    fields: dict[str, Any] = {
        name: value for name, value in options.items() if name not in ("parent", "order")
    }
    parent = options.get("parent") or ""
    return build(pb.ListSessionsRequest, parent_session_id=parent, order=_ORDERS[order], **fields)
