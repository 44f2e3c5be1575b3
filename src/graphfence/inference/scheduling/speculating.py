"""The scheduler of an engine with a draft: it widens the plain scheduler's steps.

How many drafts a step keeps is known only when it is confirmed, and others are in flight by then.
So pages are reserved as if all were kept. Rows that were not kept lie past the sequence's end,
where nothing reads them, and a later step writes them again.
"""

from collections.abc import Callable
from dataclasses import replace

from graphfence.inference.scheduling.drafting import Backoff, Drafting, drafts_for
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS, Chunk
from graphfence.inference.scheduling.scheduler import Scheduler, Step, admission_of
from graphfence.inference.scheduling.sequences import Owner, RunningSequence


class Speculating(Scheduler[Owner]):
    """After a drafted step's tokens are confirmed, `settle` it."""

    def __init__(
        self,
        drafting: Drafting,
        page_tokens: int,
        pages: int,
        grow: Callable[[int], int] | None = None,
        slots: int = SLOTS,
        step_tokens: int = STEP_TOKENS,
        windows: tuple[int, ...] = (0,),
    ) -> None:
        super().__init__(page_tokens, pages, grow, slots, step_tokens, windows)
        self._drafting, self._backoff = drafting, Backoff(drafting)
        self._overshot: list[RunningSequence[Owner]] = []

    def plan(self) -> Step[Owner] | None:
        if (step := super().plan()) is None:
            return None
        plan, seats = step.plan, step.choosing
        if overshot := [seat for seat in self._overshot if seat.live]:
            plan = plan._replace(
                admissions=(*plan.admissions, *map(admission_of, overshot)),
                rewinds=tuple((seat.slot, seat.sequence.tokens[-1]) for seat in overshot),
            )
        self._overshot = []
        drafts = 0 if plan.chunks else self._drafts(seats)
        if drafts and self._drafting.model_cost:
            plan = plan._replace(catch_up=self._catch_up(seats))
            drafts *= not any(map(self._lacking, seats))
        if drafts:
            self._backoff.spend()
            for seat in seats:
                self._widen(seat, drafts)
            plan = plan._replace(pages=tuple(self._tables.entries), drafts=drafts)
        for seat in seats:
            seat.drafts = drafts > 0
        return step if plan is step.plan else replace(step, plan=plan)

    def settle(self, step: Step[Owner], given: list[int], confirmed: list[int]) -> int:
        """For each of its seats: how many tokens the device kept, and how many the host did.

        Only a seat with no other step in flight may go on after keeping fewer. Returns the
        tokens that drafting gained.
        """
        width = 1 + step.plan.drafts
        for seat, offered, kept in zip(step.choosing, given, confirmed, strict=True):
            if not seat.live:
                continue
            seat.planned -= width - kept
            seat.unconfirmed -= width - kept
            # The last draft is never taken in by the draft model.
            self._note_drafted(seat, len(seat.sequence.tokens) - 2)
            if kept < offered:
                self._overshot.append(seat)
        gained = sum(max(kept - 1, 0) for kept in confirmed)
        # Steps that were in flight when all of them ended say nothing about the draft.
        if sequences := sum(kept > 0 for kept in confirmed):
            self._backoff.earn(sequences, step.plan.drafts, gained)
        else:
            self._backoff.refund()
        return gained

    def _drafts(self, seats: list[RunningSequence[Owner]]) -> int:
        """How many a step of these decodes drafts for each. It preempts nobody for them."""
        drafts = drafts_for(len(seats), self._drafting.tokens)
        if not drafts or not any(map(_may_gain, seats)):
            return 0
        if seats[0].planned + drafts > self._drafting.context:
            return 0
        lacking = sum(map(self._lacking, seats)) if self._drafting.model_cost else 0
        # The draft model catches up from the host's tokens, all but the last two.
        if lacking and any(
            self._lacking(seat) and seat.planned - 2 > len(seat.sequence.tokens) for seat in seats
        ):
            return 0
        if not self._backoff.allows(len(seats), drafts, lacking):
            return 0
        pages = 0
        for seat in seats:
            if short := self._tables.short(seat, seat.planned + drafts):
                self._tables.give_back(seat)
                pages += short
        if pages:
            self._make_room(pages)
        return drafts if pages <= self.pages.free else 0

    def _widen(self, seat: RunningSequence[Owner], drafts: int) -> None:
        seat.planned += drafts
        seat.unconfirmed += drafts
        self._tables.cover(seat, seat.planned)

    def _lacking(self, seat: RunningSequence[Owner]) -> int:
        """The tokens that the draft model must take in before this step could draft."""
        if seat.drafts:
            return 0
        size = self._page_tokens
        while seat.drafted // size < seat.published and (
            seat.pages[seat.drafted // size] in self.pages.drafted
        ):
            seat.drafted += size - seat.drafted % size
        return max(0, seat.planned - 2 - seat.drafted)

    def _catch_up(self, seats: list[RunningSequence[Owner]]) -> tuple[Chunk, ...]:
        chunks, budget = [], self._step_tokens
        for seat in seats:
            if count := min(self._lacking(seat), budget):
                tokens = seat.sequence.tokens[seat.drafted : seat.drafted + count]
                chunks.append(Chunk(seat.slot, seat.drafted, tuple(tokens), False))
                self._note_drafted(seat, seat.drafted + count)
                budget -= count
        return tuple(chunks)

    def _note_drafted(self, seat: RunningSequence[Owner], tokens: int) -> None:
        size = self._page_tokens
        self.pages.drafted.update(seat.pages[seat.drafted // size : tokens // size])
        seat.drafted = max(seat.drafted, tokens)


def _may_gain(seat: RunningSequence[Owner]) -> bool:
    sequence = seat.sequence
    return seat.planned + 1 < sequence.end and sequence.request.keeps_drafts
