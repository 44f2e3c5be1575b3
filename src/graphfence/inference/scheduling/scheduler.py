"""Decides each step: who is admitted, who is preempted, and which pages they use.

Sequences are served in the order in which they came, and the youngest is preempted, so the oldest
always moves on. Steps are planned before the tokens of earlier ones are confirmed. A device runs
them in order, and a step writes a layer's cache before it reads it. So a page may be given away as
soon as its holder lets go, and shared as soon as the step that fills it is planned.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from graphfence.inference.scheduling.pages import Pages, page_name
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS, Admission, Chunk, Plan
from graphfence.inference.scheduling.request import Request

Owner = TypeVar("Owner", bound=Hashable)
# A growing cache leaves as many pages again for prefixes, up to this many.
_SPARE_PAGES = 1024


@dataclass(slots=True, eq=False)
class Sequence(Generic[Owner]):
    owner: Owner
    request: Request
    # The prompt, and the new tokens that are confirmed.
    tokens: list[int]
    # The length at which it ends.
    end: int
    # While its prompt's logits are wanted, no page of it comes from the cache.
    unscored: bool
    # Of its full pages, as far as they have been needed.
    names: list[bytes] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Seat(Generic[Owner]):
    """A sequence from its admission until it ends or is preempted. Then it is not `live`."""

    sequence: Sequence[Owner]
    slot: int
    pages: list[int]
    # The tokens that it found in the cache, and those that are there once all planned steps ran.
    reused: int
    planned: int
    published: int
    decodes: bool = False
    # While drafted steps are in flight, this and `planned` count every draft as kept.
    unconfirmed: int = 0
    live: bool = True
    # The tokens that the draft model is known to have, and whether the seat's last step drafted.
    drafted: int = 0
    drafts: bool = False


@dataclass(frozen=True, slots=True)
class Step(Generic[Owner]):
    """The seats of a plan's admissions, of its chunks, and of the tokens that it chooses."""

    plan: Plan
    admitted: list[Seat[Owner]]
    chunked: list[Seat[Owner]]
    choosing: list[Seat[Owner]]


class Scheduler(Generic[Owner]):
    """`grow` asks for a cache of so many pages, and returns how many there then are."""

    def __init__(
        self,
        page_tokens: int,
        pages: int,
        grow: Callable[[int], int] | None = None,
        slots: int = SLOTS,
        step_tokens: int = STEP_TOKENS,
    ) -> None:
        self.pages = Pages(pages)
        self.waiting: OrderedDict[Owner, Sequence[Owner]] = OrderedDict()
        self.running: dict[Owner, Seat[Owner]] = {}
        # Those that the whole cache cannot hold, with the tokens that they need. They are removed.
        self.refused: list[tuple[Owner, int]] = []
        self.preemptions = 0
        self._page_tokens, self._step_tokens = page_tokens, step_tokens
        self._free_slots = list(range(slots, 0, -1))
        self._grow, self._can_grow = grow, True
        self._entries: list[tuple[int, int, int]] = []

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

    def confirm(self, seat: Seat[Owner], token: int) -> None:
        """The oldest unconfirmed token of a live seat."""
        tokens = seat.sequence.tokens
        seat.sequence.unscored = False
        if len(tokens) >= (seat.published + 1) * self._page_tokens:
            self._publish(seat, len(tokens))
        tokens.append(token)
        seat.unconfirmed -= 1

    def plan(self) -> Step[Owner] | None:
        """None if nothing can run until a token is confirmed."""
        self._entries = []
        decoding = self._decodes()
        budget = self._step_tokens - len(decoding)
        prefilling = [seat for seat in self.running.values() if not seat.decodes]
        admitted, chunked, chunks = [], [], []
        while budget > 0 and (seat := prefilling.pop(0) if prefilling else self._admit()):
            if seat.planned == seat.reused:
                admitted.append(seat)
            chunked.append(seat)
            chunks.append(self._chunk(seat, budget))
            budget -= len(chunks[-1].tokens)
        if not decoding and not chunks:
            return None
        # Attention takes them in this order, and ends soonest if the longest starts first.
        decoding.sort(key=lambda seat: -seat.planned)
        slots = tuple([seat.slot for seat in decoding])
        admissions = tuple(map(admission_of, admitted))
        longest = decoding[0].planned if slots else 0
        plan = Plan(admissions, tuple(self._entries), slots, tuple(chunks), longest)
        ending = [seat for seat, chunk in zip(chunked, chunks, strict=True) if chunk.chooses]
        return Step(plan, admitted, chunked, decoding + ending)

    def _decodes(self) -> list[Seat[Owner]]:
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

    def _extend(self, seat: Seat[Owner]) -> bool:
        """Gives it one more page, at the cost of younger ones if need be."""
        self._make_room(1)
        if len(seat.pages) == self.pages.total:
            # A token on its way may yet end it.
            if not seat.unconfirmed:
                self._refuse(seat.sequence)
            return False
        while seat.live and not self.pages.free:
            youngest = next(reversed(self.running.values()))
            self._unseat(youngest)
            self.waiting[youngest.sequence.owner] = youngest.sequence
            self.waiting.move_to_end(youngest.sequence.owner, last=False)
            self.preemptions += 1
        if seat.live:
            self._add_page(seat)
        return seat.live

    def _add_page(self, seat: Seat[Owner]) -> None:
        seat.pages.append(self.pages.take())
        self._entries.append((seat.slot, len(seat.pages) - 1, seat.pages[-1]))

    def _admit(self) -> Seat[Owner] | None:
        while self.waiting and self._free_slots:
            sequence = next(iter(self.waiting.values()))
            length, needed = len(sequence.tokens), self._pages_for(sequence)
            # The last token is always computed, for its logits.
            reusable = 0 if sequence.unscored else (length - 1) // self._page_tokens
            found = self.pages.find(self._names(sequence, reusable)[:reusable])
            taken = needed - len(found) + self.pages.unheld(found)
            self._make_room(taken)
            if needed > self.pages.total:
                self._refuse(sequence)
                continue
            # With a page to spare for each that runs, a newcomer is not preempted at once.
            if taken + len(self.running) > self.pages.free:
                return None
            self.pages.share(found)
            pages = found + [self.pages.take() for _ in range(needed - len(found))]
            reused = len(found) * self._page_tokens
            seat = Seat(sequence, self._free_slots.pop(), pages, reused, reused, len(found))
            self._entries += [(seat.slot, index, page) for index, page in enumerate(pages)]
            del self.waiting[sequence.owner]
            self.running[sequence.owner] = seat
            return seat
        return None

    def _chunk(self, seat: Seat[Owner], budget: int) -> Chunk:
        sequence, start = seat.sequence, seat.planned
        request, length = sequence.request, len(sequence.tokens)
        seat.planned = stop = min(length, start + budget)
        seat.decodes = stop == length
        chooses = seat.decodes and length < sequence.end
        seat.unconfirmed += chooses
        self._publish(seat, stop)
        chunk = Chunk(seat.slot, start, tuple(sequence.tokens[start:stop]), chooses)
        if not sequence.unscored:
            return chunk
        scored = request.prompt[start + 1 : stop + 1] if request.scores_prompt else ()
        return chunk._replace(scored=scored, keeps_logits=request.keeps_logits)

    def _make_room(self, pages: int) -> None:
        if self._grow is None or not self._can_grow:
            return
        total = self.pages.total
        wanted = total - self.pages.free + pages + len(self.running)
        if wanted + min(wanted, _SPARE_PAGES) <= total:
            return
        # Growing drops the graphs, so it also covers those who are about to be admitted.
        wanted += sum(map(self._pages_for, islice(self.waiting.values(), 1, len(self._free_slots))))
        wanted = max(wanted + min(wanted, _SPARE_PAGES), total * 3 // 2)
        self.pages.grow(self._grow(wanted))
        self._can_grow = self.pages.total >= wanted

    def _pages_for(self, sequence: Sequence[Owner]) -> int:
        return -(-len(sequence.tokens) // self._page_tokens)

    def _names(self, sequence: Sequence[Owner], pages: int) -> list[bytes]:
        names, size = sequence.names, self._page_tokens
        for start in range(len(names) * size, pages * size, size):
            before = names[-1] if names else b""
            names.append(page_name(before, sequence.tokens[start : start + size]))
        return names

    def _publish(self, seat: Seat[Owner], tokens: int) -> None:
        full = tokens // self._page_tokens
        names = self._names(seat.sequence, full)
        for index in range(seat.published, full):
            self.pages.publish(seat.pages[index], names[index])
        seat.published = full

    def _unseat(self, seat: Seat[Owner]) -> None:
        seat.live = False
        del self.running[seat.sequence.owner]
        self.pages.release(seat.pages)
        self._free_slots.append(seat.slot)

    def _refuse(self, sequence: Sequence[Owner]) -> None:
        self.remove(sequence.owner)
        self.refused.append((sequence.owner, len(sequence.tokens)))


def admission_of(seat: Seat[Owner]) -> Admission:
    request, tokens = seat.sequence.request, seat.sequence.tokens
    adjusts = request.sampling.adjusts or request.grammar is not None
    known = (request.prompt, tuple(tokens[len(request.prompt) :])) if adjusts else ((), ())
    logprobs = request.logprobs is not None
    return Admission(seat.slot, len(tokens) - 1, request.sampling, adjusts, logprobs, *known)
