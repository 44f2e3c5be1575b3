"""Continuous batching: decides which sequences run in each step, and which pages they use.

Requests are served in order of arrival. When the KV cache is full, the newest is preempted and
later recomputed, so the oldest always makes progress.

Steps are planned before the tokens of earlier steps have reached the host. The device runs them in
order, and a step writes a layer's cache before it reads it. So a page can be reused as soon as it
is released, and shared as soon as the step that fills it is planned.
"""

from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import islice
from typing import Generic

from graphfence.inference.scheduling.pages import PagePool
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS, Admission, Chunk, Plan, Scoring
from graphfence.inference.scheduling.request import Request
from graphfence.inference.scheduling.sequences import Owner, RunningSequence, Sequence
from graphfence.inference.scheduling.states import StateTables
from graphfence.inference.scheduling.tables import PageTables, held

# A cache that grows takes twice what it needs, to keep prefixes, but at most this many more pages.
_SPARE_PAGES = 1024


@dataclass(frozen=True, slots=True)
class Step(Generic[Owner]):
    """A plan, with the sequences of its admissions, of its chunks and of its new tokens."""

    plan: Plan
    admitted: list[RunningSequence[Owner]]
    chunked: list[RunningSequence[Owner]]
    choosing: list[RunningSequence[Owner]]


class Scheduler(Generic[Owner]):
    """`grow` asks for a cache of so many pages, and returns how many there then are.

    There is a page table for each of the `windows`, and the pool has `pages` pages for each table.
    For a model with recurrent layers, the cache also has a state for each `pages_per_state` pages.
    A sequence that grows past a `rope_switch` is computed again, since all of its keys change.
    """

    def __init__(
        self,
        page_tokens: int,
        pages: int,
        grow: Callable[[int], int] | None = None,
        slots: int = SLOTS,
        step_tokens: int = STEP_TOKENS,
        windows: tuple[int, ...] = (0,),
        pages_per_state: int = 0,
        rope_switch: int = 0,
    ) -> None:
        self.pages = PagePool(pages * len(windows))
        self._tables = PageTables(self.pages, page_tokens, windows)
        self.states: StateTables | None = None
        if pages_per_state:
            self.states = StateTables(self.pages, self._tables, page_tokens, pages_per_state)
        self.waiting: OrderedDict[Owner, Sequence[Owner]] = OrderedDict()
        self.running: dict[Owner, RunningSequence[Owner]] = {}
        # Requests that were dropped because even the whole cache is too small, with their lengths.
        self.refused: list[tuple[Owner, int]] = []
        self.preemptions = 0
        # The sequences that sit out until their grammar's next mask is ready. The engine sets it.
        self.paused: Container[Owner] = ()
        self._page_tokens, self._step_tokens = page_tokens, step_tokens
        self._free_slots = list(range(slots, 0, -1))
        self._grow, self._can_grow = grow, True
        self._rope_switch = rope_switch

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
        needs_prompt_logits = (request.scores_prompt or request.keeps_logits) and not new_tokens
        self.waiting[owner] = Sequence(owner, request, tokens, end, needs_prompt_logits)

    def remove(self, owner: Owner) -> None:
        if self.waiting.pop(owner, None) is None and owner in self.running:
            self._release(self.running[owner])

    def confirm(self, running: RunningSequence[Owner], token: int) -> None:
        """Records the oldest unconfirmed token of a live sequence, once it has reached the host."""
        tokens = running.sequence.tokens
        running.sequence.needs_prompt_logits = False
        if len(tokens) >= (running.hashed_pages + 1) * self._page_tokens:
            self._tables.publish(running, len(tokens))
            if self.states is not None:
                self.states.confirm(running)
        tokens.append(token)
        running.unconfirmed -= 1

    def plan(self) -> Step[Owner] | None:
        """Plans the next step, or returns None if nothing can run until a token is confirmed."""
        self._tables.entries = []
        decoding = self._decodes()
        budget = self._step_tokens - len(decoding)
        prefilling = [running for running in self.running.values() if not running.decodes]
        admitted, chunked, chunks = [], [], []
        while budget > 0 and (running := prefilling.pop(0) if prefilling else self._admit()):
            if (chunk := self._chunk(running, budget)) is None:
                break
            if chunk.position == running.reused:
                admitted.append(running)
            chunked.append(running)
            chunks.append(chunk)
            # An unfinished prompt ends the step, so only the newest is ever partly prefilled.
            budget = budget - len(chunk.tokens) if running.decodes else 0
        if not decoding and not chunks:
            return None
        # Attention takes them in this order, and ends soonest if the longest starts first.
        decoding.sort(key=lambda running: -running.planned)
        slots = tuple([running.slot for running in decoding])
        admissions = tuple(map(admission_of, admitted))
        longest = decoding[0].planned if slots else 0
        plan = Plan(admissions, tuple(self._tables.entries), slots, tuple(chunks), longest)
        if self.states is not None:
            plan = plan._replace(states=self.states.changes())
        ending = [running for running, chunk in zip(chunked, chunks, strict=True) if chunk.chooses]
        return Step(plan, admitted, chunked, decoding + ending)

    def _decodes(self) -> list[RunningSequence[Owner]]:
        decoding = []
        for running in list(self.running.values()):
            sequence = running.sequence
            if not (running.live and running.decodes) or running.planned + 1 >= sequence.end:
                continue
            if self._passes_rope_switch(sequence, running.planned + 1):
                # A token that is still in flight may end the sequence, or be a rejected draft.
                if not running.unconfirmed:
                    self._requeue(running)
                continue
            if sequence.request.grammar is not None and self._waits_for_mask(running):
                continue
            if running.planned == len(running.pages) * self._page_tokens and not self._extend(
                running
            ):
                continue
            self._reserve(running, 1)
            decoding.append(running)
        return decoding

    def _reserve(self, running: RunningSequence[Owner], tokens: int) -> None:
        """Counts this many more tokens of a decoding sequence as planned."""
        running.planned += tokens
        running.unconfirmed += tokens
        if self.states is not None and running.planned % self._page_tokens < tokens:
            self.states.decode(running, running.planned - tokens, batch=len(self.running))

    def _passes_rope_switch(self, sequence: Sequence[Owner], length: int) -> bool:
        return 0 < self._rope_switch < length and not sequence.long_rope

    def _waits_for_mask(self, running: RunningSequence[Owner]) -> bool:
        return running.sequence.owner in self.paused

    def _extend(self, running: RunningSequence[Owner]) -> bool:
        """Gives a sequence one more page, and preempts the newest sequences if none is free."""
        pages = self._tables.count
        self._tables.free_passed(running)
        self._make_room(pages)
        if self.pages.free < pages and len(held(running.tables)) + pages > self.pages.total:
            # A token that is still in flight may end the sequence, so wait for that first.
            if not running.unconfirmed:
                self._refuse(running.sequence)
            return False
        while running.live and self.pages.free < pages:
            self._requeue(next(reversed(self.running.values())))
            self.preemptions += 1
        if running.live:
            self._tables.allocate(running, running.planned + 1)
        return running.live

    def _admit(self) -> RunningSequence[Owner] | None:
        while self.waiting and self._free_slots:
            sequence = next(iter(self.waiting.values()))
            tables, length, most = self._tables, len(sequence.tokens), self._pages_for(sequence)
            if self._passes_rope_switch(sequence, length):
                sequence.long_rope, sequence.hashes = True, []
            found = tables.find(sequence, _first_with_logits(sequence) // self._page_tokens)
            matched = len(found[0])
            if self.states is not None:
                found = self.states.cut_back(sequence, found)
            in_use = len(pages := held(found)) - self.pages.count_free(pages)
            self._make_room(most - in_use, newcomers=1)
            if tables.needed(length) > self.pages.total:
                self._refuse(sequence)
                continue
            # Keep a spare page for each running sequence, or the new one would soon be preempted.
            spare = len(self.running) * tables.count
            if min(most, self.pages.total) - in_use + spare > self.pages.free:
                return None
            state = None
            if self.states and not (state := self.states.take(sequence, len(found[0]), matched)):
                return None
            reused = len(found[0]) * self._page_tokens
            running = RunningSequence(
                sequence, self._free_slots.pop(), found, reused, reused, len(found[0]), state=state
            )
            tables.share(running)
            if not tables.windowed:
                tables.allocate(running, length)
            del self.waiting[sequence.owner]
            self.running[sequence.owner] = running
            return running
        return None

    def _chunk(self, running: RunningSequence[Owner], budget: int) -> Chunk | None:
        """The prompt's next chunk. With sliding windows, pages are taken chunk by chunk.

        Returns None if the prompt has to wait for pages.
        """
        sequence, start = running.sequence, running.planned
        request, length = sequence.request, len(sequence.tokens)
        stop = min(length, start + budget)
        if pages := self._tables.missing(running, stop):
            self._tables.free_passed(running)
            self._make_room(pages)
        running.planned = stop = self._tables.allocate(running, stop)
        if stop == start:
            return None
        running.decodes = stop == length
        chooses = running.decodes and length < sequence.end
        running.unconfirmed += chooses
        self._tables.publish(running, stop)
        if self.states is not None:
            self.states.prefill(running, start)
        chunk = Chunk(running.slot, start, tuple(sequence.tokens[start:stop]), chooses)
        if not sequence.needs_prompt_logits:
            return chunk
        scoring = _scoring(request, start, stop)
        return chunk._replace(scoring=scoring, keeps_logits=request.keeps_logits)

    def _make_room(self, pages: int, newcomers: int = 0) -> None:
        """Grows the cache, if it may and more `pages` or sequences would leave too little spare."""
        if self._grow is None or not self._can_grow:
            return
        total, tables = self.pages.total, self._tables.count
        wanted = total - self.pages.free + pages + len(self.running) * tables
        for_states = self._pages_for_states(len(self.running) + newcomers)
        if max(wanted + min(wanted, _SPARE_PAGES * tables), for_states) <= total:
            return
        # Growing discards the CUDA graphs, so make room for the waiting requests as well.
        waiting = list(islice(self.waiting.values(), 1, len(self._free_slots)))
        wanted += sum(map(self._pages_for, waiting))
        for_states = self._pages_for_states(len(self.running) + newcomers + len(waiting))
        wanted = max(wanted + min(wanted, _SPARE_PAGES * tables), for_states, total * 3 // 2)
        self.pages.grow(self._grow(-(-wanted // tables)) * tables)
        self._can_grow = self.pages.total >= wanted
        if self.states is not None:
            self.states.follow_pages()

    def _pages_for_states(self, sequences: int) -> int:
        return 0 if self.states is None else self.states.pages_for(sequences)

    def _pages_for(self, sequence: Sequence[Owner]) -> int:
        return self._tables.needed(len(sequence.tokens), self._step_tokens)

    def _release(self, running: RunningSequence[Owner]) -> None:
        running.live = False
        del self.running[running.sequence.owner]
        self._tables.release(running)
        if self.states is not None:
            self.states.release(running)
        self._free_slots.append(running.slot)

    def _requeue(self, running: RunningSequence[Owner]) -> None:
        """Takes a sequence's slot and pages, and makes it the first to be admitted again."""
        self._release(running)
        self.waiting[running.sequence.owner] = running.sequence
        self.waiting.move_to_end(running.sequence.owner, last=False)

    def _refuse(self, sequence: Sequence[Owner]) -> None:
        self.remove(sequence.owner)
        self.refused.append((sequence.owner, len(sequence.tokens)))


def _first_with_logits(sequence: Sequence[Owner]) -> int:
    """The position of the first token whose logits are needed. Only those before may be reused."""
    if not sequence.needs_prompt_logits:
        return len(sequence.tokens) - 1
    return 0 if sequence.request.keeps_logits else sequence.request.first_scored - 1


def _scoring(request: Request, start: int, stop: int) -> Scoring | None:
    """What to score after the prompt's tokens from `start` to `stop`, if anything."""
    first = max(start, request.first_scored - 1)
    if not request.scores_prompt or not (tokens := request.prompt[first + 1 : stop + 1]):
        return None
    alternatives = bool(request.logprobs) or request.prompt_alternatives is not None
    return Scoring(first - start, tokens, request.score_temperature, alternatives)


def admission_of(running: RunningSequence[Owner]) -> Admission:
    request, tokens = running.sequence.request, running.sequence.tokens
    adjusts = request.sampling.adjusts or request.grammar is not None or request.min_new_tokens > 0
    known = (request.prompt, tuple(tokens[len(request.prompt) :])) if adjusts else ((), ())
    logprobs = request.logprobs is not None
    admission = Admission(
        running.slot, len(tokens) - 1, request.sampling, adjusts, logprobs, *known
    )
    if not request.min_new_tokens:
        return admission
    return admission._replace(
        end_tokens=request.end_tokens + request.stop_tokens,
        ends_from=len(request.prompt) - 1 + request.min_new_tokens,
    )
