"""What is written in the same transaction as a round's events."""

from sojourn_server.core import views
from sojourn_server.core.machine import Round
from sojourn_server.store import SessionRef, Store
from sojourn_server.store.database import Write
from sojourn_server.store.journal import DELETE_WORKER_CALLS
from sojourn_server.store.tabs import dropping
from sojourn_server.store.workers import note_stragglers


def writes_beside(store: Store, ref: SessionRef, decided: Round) -> list[Write]:
    notable = views.is_notable(decided.events, decided.listing)
    more = [store.notices.write(ref)] if notable else []
    more += store.spending(ref, decided.bill)
    if store.notifications.webhooks:
        more += store.notifications.writes(ref, decided)
    if decided.kept_tabs:
        more.append(dropping(ref.key, decided.kept_tabs))
    if decided.worker_calls and (unwanted := decided.unwanted_worker_calls):
        more.append(note_stragglers(ref, unwanted))
    if decided.bugs and any(event.session_faulted.dropped for event in decided.events):
        # A state that was salvaged no longer knows which calls it had given to workers.
        more.append((DELETE_WORKER_CALLS, [(ref.key,)]))
    return more
