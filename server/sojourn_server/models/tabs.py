"""Keeps count of the requests that one effect sends to models, however each of them ends.

An effect's task carries its tab in a context variable, and so do the tasks that it starts. A probe
that several effects share is therefore on the tab of the one that sent it.
"""

import asyncio
import itertools
import math
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.config.prices import Price
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.core.costs import add_cost
from sojourn_server.core.facts import Purpose, Record
from sojourn_server.core.sent import MAX_REQUESTS, Sent, fit_together
from sojourn_server.core.units import tokens
from sojourn_server.errors import Code
from sojourn_server.models import fees, token_counts
from sojourn_server.models.prices import Prices
from sojourn_server.models.prompt import ModelError
from sojourn_server.models.reader import Reader
from sojourn_server.models.unsent import Unsent
from sojourn_server.recorder import Tally

TAB: ContextVar["Tab | None"] = ContextVar("tab", default=None)
Save = Callable[[Sequence[Record]], Awaitable[object]]
"""Writes records outside of any round, whether or not it is waited for."""

_IDS = itertools.count(secrets.randbits(62) + 1)


class Tab:
    def __init__(
        self, owner: str, agent: str, purpose: Purpose, prices: Prices, save: Save
    ) -> None:
        self.owner = owner
        self.user = ""
        """The end user whose message it answers, if that is an end user's."""
        self.needs_price = False
        """Set where a limit in money applies, which a call with no price would escape."""
        self.within_quota_ms = 0
        """When the effect's own round found that no quota was spent, if it did."""
        self.keep = save
        """Takes the calls that must outlast a crash. `save` takes those that no round has."""
        self.kept: list[Record] = []
        self.tally: Tally | None = None
        self.say_unsent: Callable[[bool], asyncio.Future[None]] | None = None
        self.unsent: Unsent | None = None
        self.context_tokens = 0
        self.reserves: dict[object, Callable[[int], None]] = {}
        """By quota, what to call with the effect's cost once that is on disk."""
        self._held: asyncio.Event | None = None
        self._agent = agent
        self._purpose = purpose
        self._prices = prices
        self._save = save
        self._open: list[_Request] = []
        self._ended: list[Record] = []
        self._saved: set[int] = set()
        self._closed = False
        self._sent: list[Sent] = []
        self._sent_count = 0

    def records(self) -> Sequence[Record]:
        """A request that is under way counts as cut at this moment."""
        return [*self._ended, *[request.record() for request in tuple(self._open)]]

    def requests(self) -> Sequence[Sent]:
        return tuple(self._sent)

    def note(self, sent: Sent) -> None:
        """Keeps a request for the journal. The oldest give way where they pass a limit."""
        sent.record.number = self._sent_count = self._sent_count + 1
        self._sent.append(sent)
        while len(self._sent) > MAX_REQUESTS or not fit_together(self._sent):
            del self._sent[0]

    def add(self, reported: pb.Usage) -> None:
        """Takes what users' code says that it has spent, on a model that is not known here."""
        (usage := pb.Usage()).CopyFrom(reported)
        usage.priced_tokens = usage.priced_tokens or (tokens(usage) if usage.cost_nanos else 0)
        self._ended.append(Record(next(_IDS), now_ms(), self._agent, "", self._purpose, usage))

    def wait_in_line(self) -> None:
        """Its next request may be held back for long."""
        # Otherwise a crash's estimate has a request to stand for.
        is_all_kept = not self._open and len(self._ended) == len(self.kept)
        if self.say_unsent and is_all_kept and not self._closed:
            self.unsent = self.unsent or Unsent(self.say_unsent)
            self.unsent.begin()

    def hold(self, is_ending: bool) -> None:
        """No request goes out while a round that may have taken the tab is being committed."""
        if is_ending:
            self._held = self._held or asyncio.Event()
        elif held := self._held:
            self._held = None
            held.set()

    def close(self, committed: Sequence[Record]) -> Awaitable[object] | None:
        """Saves every call but those. A shared probe that goes out later saves itself."""
        self._shut()
        self._saved.update([record.id for record in committed])
        cut = [request.record() for request in self._open if request.id not in self._saved]
        return self._save_new([*self._ended, *cut])

    def abandon(self) -> None:
        """Closes it, and leaves its last request to the estimate that follows a crash."""
        self._shut()
        if self.unsent:
            self.unsent.abandon()
        if len(ended := self._ended if self._open else self._ended[:-1]) > len(self.kept):
            self._keep(ended)
        self._saved.update([each.id for each in self._open], [each.id for each in self._ended])

    def detach_reserves(self) -> Callable[[], None]:
        """Gives what frees them, which must wait until the calls so far are on disk."""
        reserves, self.reserves = self.reserves, {}
        cost = sum(record.usage.cost_nanos for record in self.records()) if reserves else 0

        def free() -> None:
            for settle in reserves.values():
                settle(cost)

        return free

    def _shut(self) -> None:
        self._closed = True
        self.hold(False)
        if self.unsent:
            self.unsent.stop()
        if self.reserves:
            self.detach_reserves()()
        if tally := self.tally:
            self.tally = None
            tally.pacer.forget(self._update_tally)
            tally.clear()

    async def most_nanos(self, models: Iterable[str], usage: pb.Usage, uses: Sequence[str]) -> int:
        """What such a call costs on the dearest of these models."""
        most = 0
        for model in models:
            add_cost(usage, await self._prices.of(model), uses=uses)
            most = max(most, usage.cost_nanos)
        return most

    async def count(
        self,
        prompt: Prompt,
        model: str,
        reader: Reader,
        send: Callable[[], Awaitable[None]],
        *,
        probing: bool,
        uses: Sequence[str] = (),
    ) -> None:
        """Sends one request, whose response goes to the reader.

        `uses` has the uses of hosted tools that the response will not report.
        """
        if (price := await self._prices.of(model)) is None and self.needs_price:
            raise unpriced()
        while (obstacle := self._before_request()) is not None:
            await obstacle
        purpose = "probe" if probing else self._purpose
        request = _Request(self._agent, model, purpose, prompt, reader, price, uses)
        self._open.append(request)
        failure = None
        if self.tally:
            self.tally.pacer.soon(self._update_tally)
        try:
            await send()
            if not request.is_reported:
                # This measures a large request in slices, so that its estimate then takes no time.
                await token_counts.most_tokens_in_slices(prompt)
        except Exception as error:
            failure = getattr(error, "reason", "")
            raise
        finally:
            self._open.remove(request)
            if request.id not in self._saved and request.is_billed(failure):
                self._ended.append(request.record())
                if self._closed:
                    self._save_new(self._ended)

    def _before_request(self) -> Awaitable[object] | None:
        if self._held:
            return self._held.wait()
        if self._closed:
            return None
        if self.unsent and self.unsent.stop():
            return self.unsent.take_back()
        # A crash leaves one estimate for the effect, which can stand only for its last request.
        return self._keep(self._ended) if len(self._ended) > len(self.kept) else None

    def _update_tally(self) -> None:
        if self.tally and self._open:
            self.tally.note(*self._open[-1].tallied())
            self.tally.pacer.soon(self._update_tally)

    def _keep(self, ended: Sequence[Record]) -> Awaitable[object]:
        self.kept += (new := ended[len(self.kept) :])
        if self.tally:
            self.tally.note(0, 0, 0, 0)
        return self.keep(new)

    def _save_new(self, records: Sequence[Record]) -> Awaitable[object] | None:
        if not (new := [record for record in records if record.id not in self._saved]):
            return None
        self._saved.update(record.id for record in new)
        return self._save(new)


def unpriced() -> ModelError:
    problem = (
        "A limit in money applies, and this model has no known price: "
        "give it a [prices] section in the server's config."
    )
    return ModelError(Code.FAILED_PRECONDITION, "PRICE_UNKNOWN", problem)


class _Request:
    def __init__(
        self,
        agent: str,
        model: str,
        purpose: Purpose,
        prompt: Prompt,
        reader: Reader,
        price: Price | None,
        uses: Sequence[str],
    ) -> None:
        self.id = next(_IDS)
        self._facts = now_ms(), agent, model, purpose
        self._prompt = prompt
        self._reader = reader
        self._price = price
        self._uses = uses
        # A reply that a provider pauses takes several requests, which share one output.
        self._size_before, self._slots_before = reader.output.size, len(reader.slots)
        self._sampled_size, self._tokens_per_character = -1, 0.0

    @property
    def is_reported(self) -> bool:
        """Counts that come before the end of a response are only those so far."""
        return self._reader.usage is not None and self._reader.finish is not None

    def is_billed(self, failure: str | None) -> bool:
        """Providers charge nothing for a request that they refuse, or never get."""
        reader = self._reader
        if failure is None or reader.usage is not None or reader.output.size > self._size_before:
            return True
        # A model may work for long without a word.
        return failure == "PROVIDER_STALLED"

    def tallied(self) -> tuple[int, int, int, int]:
        """The provider's counts, and an estimate of the output that they do not cover yet."""
        if (usage := self._reader.usage) is None:
            return 0, 0, 0, self._written()
        written = max(usage.output_tokens, 0 if self.is_reported else self._written())
        return usage.input_tokens, usage.cached_input_tokens, usage.cache_write_tokens, written

    def _written(self) -> int:
        output = self._reader.output
        # A sample costs more than reading many tokens, and a few more would hardly change it.
        if not self._sampled_size <= (size := output.size) <= self._sampled_size * 3 // 2:
            self._sampled_size = size
            self._tokens_per_character = token_counts.tokens_per_character(output.sample())
        return math.ceil((size - self._size_before) * self._tokens_per_character)

    def record(self) -> Record:
        usage, prompt = pb.Usage(), self._prompt
        if self._reader.usage is not None:
            usage.CopyFrom(self._reader.usage)
        if not self.is_reported:
            usage.output_tokens = max(usage.output_tokens, self._written())
            usage.input_tokens = usage.input_tokens or max(token_counts.most_tokens(prompt), 1)
            usage.estimated_tokens = usage.input_tokens + usage.output_tokens
        if self._price is not None:
            long_cache = prompt.settings is not None and prompt.settings.cache_ttl == "1h"
            uses = [*self._uses, *fees.uses_in(self._reader.slots[self._slots_before :])]
            add_cost(usage, self._price, long_cache=long_cache, uses=uses)
        return Record(self.id, *self._facts, usage)
