"""Decides each step: who is admitted, who is preempted, and which pages they use.

Sequences are served in the order in which they came, and the youngest is preempted, so the oldest
always moves on. Steps are planned before the tokens of earlier ones are confirmed. A device runs
them in order, and a step writes a layer's cache before it reads it. So a page may be given away as
soon as its holder lets go, and shared as soon as the step that fills it is planned.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Generic

from graphfence.inference.scheduling.pages import Pages
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS, Admission, Chunk, Plan
from graphfence.inference.scheduling.request import Request
from graphfence.inference.scheduling.sequences import Owner, RunningSequence, Sequence
from graphfence.inference.scheduling.tables import Tables, held

# A growing cache leaves as many pages again for prefixes, up to this many.
_SPARE_PAGES = 1024


@dataclass(frozen=True, slots=True)
class Step(Generic[Owner]):
    """The seats of a plan's admissions, of its chunks, and of the tokens that it chooses."""

    plan: Plan
    admitted: list[RunningSequence[Owner]]
    chunked: list[RunningSequence[Owner]]
    choosing: list[RunningSequence[Owner]]


class Scheduler(Generic[Owner]):
    """`grow` asks for a cache of so many pages, and returns how many there then are.

    There is a page table for each of the `windows`, and the cache has its `pages` for each.
    """

    def __init__(
        self,
        page_tokens: int,
        pages: int,
        grow: Callable[[int], int] | None = None,
        slots: int = SLOTS,
        step_tokens: int = STEP_TOKENS,
        windows: tuple[int, ...] = (0,),
    ) -> None:
        self.pages = Pages(pages * len(windows))
        self._tables = Tables(self.pages, page_tokens, windows)
        self.waiting: OrderedDict[Owner, Sequence[Owner]] = OrderedDict()
        self.running: dict[Owner, RunningSequence[Owner]] = {}
        # Those that the whole cache cannot hold, with the tokens that they need. They are removed.
        self.refused: list[tuple[Owner, int]] = []
        self.preemptions = 0
        self._page_tokens, self._step_tokens = page_tokens, step_tokens
        self._free_slots = list(range(slots, 0, -1))
        self._grow, self._can_grow = grow, True

    @property
    def cache_pages(self) -> int:
        return self.pages.total // self._tables.count

    @property
    def used_tokens(self) -> int:
        return (self.pages.total - self.pages.free) * self._page_tokens // self._tables.count

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, owner: Owner, request: Request, new_tokens: tuple[int, ...] = ()) -> None:
        # Memory that was short a while ago may be free now.
        self._can_grow |= not self.busy
        tokens, end = [*request.prompt, *new_tokens], len(request.prompt) + request.limit
        unscored = (request.scores_prompt or request.keeps_logits) and not new_tokens
        self.waiting[owner] = Sequence(owner, request, tokens, end, unscored)

    def remove(self, owner: Owner) -> None:
        if self.waiting.pop(owner, None) is None and owner in self.running:
            self._unseat(self.running[owner])

    def confirm(self, seat: RunningSequence[Owner], token: int) -> None:
        """The oldest unconfirmed token of a live seat."""
        tokens = seat.sequence.tokens
        seat.sequence.unscored = False
        if len(tokens) >= (seat.published + 1) * self._page_tokens:
            self._tables.publish(seat, len(tokens))
        tokens.append(token)
        seat.unconfirmed -= 1

    def plan(self) -> Step[Owner] | None:
        """None if nothing can run until a token is confirmed."""
        self._tables.entries = []
        decoding = self._decodes()
        budget = self._step_tokens - len(decoding)
        prefilling = [seat for seat in self.running.values() if not seat.decodes]
        admitted, chunked, chunks = [], [], []
        while budget > 0 and (seat := prefilling.pop(0) if prefilling else self._admit()):
            if (chunk := self._chunk(seat, budget)) is None:
                break
            if chunk.position == seat.reused:
                admitted.append(seat)
            chunked.append(seat)
            chunks.append(chunk)
            # So only the youngest is ever part of the way through its prompt.
            budget = budget - len(chunk.tokens) if seat.decodes else 0
        if not decoding and not chunks:
            return None
        # Attention takes them in this order, and ends soonest if the longest starts first.
        decoding.sort(key=lambda seat: -seat.planned)
        slots = tuple([seat.slot for seat in decoding])
        admissions = tuple(map(admission_of, admitted))
        longest = decoding[0].planned if slots else 0
        plan = Plan(admissions, tuple(self._tables.entries), slots, tuple(chunks), longest)
        ending = [seat for seat, chunk in zip(chunked, chunks, strict=True) if chunk.chooses]
        return Step(plan, admitted, chunked, decoding + ending)

    def _decodes(self) -> list[RunningSequence[Owner]]:
        decoding = []
        for seat in list(self.running.values()):
            sequence = seat.sequence
            if not (seat.live and seat.decodes) or seat.planned + 1 >= sequence.end:
                continue
            # A grammar needs each token on the host before it can allow the next.
            if seat.unconfirmed and sequence.request.grammar is not None:
                continue
            if seat.planned == len(seat.pages) * self._page_tokens and not self._extend(seat):
                continue
            seat.planned += 1
            seat.unconfirmed += 1
            decoding.append(seat)
        return decoding

    def _extend(self, seat: RunningSequence[Owner]) -> bool:
        """Gives it one more page, at the cost of younger ones if need be."""
        pages = self._tables.count
        self._tables.give_back(seat)
        self._make_room(pages)
        if self.pages.free < pages and len(held(seat.tables)) + pages > self.pages.total:
            # A token on its way may yet end it.
            if not seat.unconfirmed:
                self._refuse(seat.sequence)
            return False
        while seat.live and self.pages.free < pages:
            youngest = next(reversed(self.running.values()))
            self._unseat(youngest)
            self.waiting[youngest.sequence.owner] = youngest.sequence
            self.waiting.move_to_end(youngest.sequence.owner, last=False)
            self.preemptions += 1
        if seat.live:
            self._tables.cover(seat, seat.planned + 1)
        return seat.live

    def _admit(self) -> RunningSequence[Owner] | None:
        while self.waiting and self._free_slots:
            sequence = next(iter(self.waiting.values()))
            tables, length, most = self._tables, len(sequence.tokens), self._pages_for(sequence)
            # The last token is always computed, for its logits.
            reusable = 0 if sequence.unscored else (length - 1) // self._page_tokens
            found = tables.find(sequence, reusable)
            in_use = len(pages := held(found)) - self.pages.unheld(pages)
            self._make_room(most - in_use)
            if tables.needed(length) > self.pages.total:
                self._refuse(sequence)
                continue
            # With a page to spare for each that runs, a newcomer is not preempted at once.
            spare = len(self.running) * tables.count
            if min(most, self.pages.total) - in_use + spare > self.pages.free:
                return None
            reused = len(found[0]) * self._page_tokens
            seat = RunningSequence(
                sequence, self._free_slots.pop(), found, reused, reused, len(found[0])
            )
            tables.share(seat)
            if not tables.windowed:
                tables.cover(seat, length)
            del self.waiting[sequence.owner]
            self.running[sequence.owner] = seat
            return seat
        return None

    def _chunk(self, seat: RunningSequence[Owner], budget: int) -> Chunk | None:
        """With windows a prompt takes its pages as it goes, and may have to wait for them."""
        sequence, start = seat.sequence, seat.planned
        request, length = sequence.request, len(sequence.tokens)
        stop = min(length, start + budget)
        if pages := self._tables.short(seat, stop):
            self._tables.give_back(seat)
            self._make_room(pages)
        seat.planned = stop = self._tables.cover(seat, stop)
        if stop == start:
            return None
        seat.decodes = stop == length
        chooses = seat.decodes and length < sequence.end
        seat.unconfirmed += chooses
        self._tables.publish(seat, stop)
        chunk = Chunk(seat.slot, start, tuple(sequence.tokens[start:stop]), chooses)
        if not sequence.unscored:
            return chunk
        scored = request.prompt[start + 1 : stop + 1] if request.scores_prompt else ()
        return chunk._replace(scored=scored, keeps_logits=request.keeps_logits)

    def _make_room(self, pages: int) -> None:
        if self._grow is None or not self._can_grow:
            return
        total, tables = self.pages.total, self._tables.count
        wanted = total - self.pages.free + pages + len(self.running) * tables
        if wanted + min(wanted, _SPARE_PAGES * tables) <= total:
            return
        # Growing drops the graphs, so it also covers those who are about to be admitted.
        wanted += sum(map(self._pages_for, islice(self.waiting.values(), 1, len(self._free_slots))))
        wanted = max(wanted + min(wanted, _SPARE_PAGES * tables), total * 3 // 2)
        self.pages.grow(self._grow(-(-wanted // tables)) * tables)
        self._can_grow = self.pages.total >= wanted

    def _pages_for(self, sequence: Sequence[Owner]) -> int:
        return self._tables.needed(len(sequence.tokens), self._step_tokens)

    def _unseat(self, seat: RunningSequence[Owner]) -> None:
        seat.live = False
        del self.running[seat.sequence.owner]
        self._tables.release(seat)
        self._free_slots.append(seat.slot)

    def _refuse(self, sequence: Sequence[Owner]) -> None:
        self.remove(sequence.owner)
        self.refused.append((sequence.owner, len(sequence.tokens)))


def admission_of(seat: RunningSequence[Owner]) -> Admission:
    request, tokens = seat.sequence.request, seat.sequence.tokens
    adjusts = request.sampling.adjusts or request.grammar is not None
    known = (request.prompt, tuple(tokens[len(request.prompt) :])) if adjusts else ((), ())
    logprobs = request.logprobs is not None
    return Admission(seat.slot, len(tokens) - 1, request.sampling, adjusts, logprobs, *known)
