"""Reads the filters that a listing and a search of many sessions share."""

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.core.authority import Actor
from sojourn_server.core.units import millis
from sojourn_server.errors import invalid
from sojourn_server.store.filters import ALL_TIME, Filters
from sojourn_server.store.listings import Listings

Request = pb.ListSessionsRequest | pb.SearchSessionsRequest

_RATINGS: dict[int, tuple[int, ...]] = {
    pb.FEEDBACK_FILTER_UNSPECIFIED: (),
    pb.FEEDBACK_FILTER_ANY: tuple(pb.Rating.values()),
    pb.FEEDBACK_FILTER_GOOD: (pb.RATING_GOOD,),
    pb.FEEDBACK_FILTER_BAD: (pb.RATING_BAD,),
}


async def filters_of(listings: Listings, actor: Actor, request: Request) -> Filters:
    """They let no session pass whose agent the actor does not reach."""
    checks.check_metadata(request.metadata)
    for field in ("parent_session_id", "owner", "agent", "failure"):
        checks.check_name(field, getattr(request, field), required=False)
    if request.feedback not in _RATINGS:
        raise invalid("feedback", "is not one that this server knows")
    return Filters(
        actor.tenant,
        times=_times(request),
        agents=await _agents(listings, actor, request.agent),
        owner=request.owner,
        parent_id=request.parent_session_id,
        status=request.status,
        labels=request.metadata,
        with_loops=request.with_loops,
        workflows=request.workflows,
        for_search=isinstance(request, pb.SearchSessionsRequest),
        failure=request.failure,
        ratings=_RATINGS[request.feedback],
        only_users_feedback=actor.is_end_user,
    )


def _times(request: Request) -> range:
    start = millis(request.start_time) if request.HasField("start_time") else ALL_TIME.start
    end = millis(request.end_time) if request.HasField("end_time") else ALL_TIME.stop
    if end <= start:
        raise invalid("end_time", "must be after start_time")
    return range(start, end)


async def _agents(listings: Listings, actor: Actor, named: str) -> list[str] | None:
    if not named and actor.agents is None:
        return None
    known = [named] if named else await listings.agents(actor.tenant)
    return [agent for agent in known if actor.reaches_listed(agent)]
