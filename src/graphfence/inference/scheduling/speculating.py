"""The scheduler for speculative decoding. It adds drafted tokens to the plain scheduler's steps.

How many drafts a step accepts is known only when it is confirmed, and later steps are in flight by
then. So pages are reserved as if all were accepted. The cache rows of rejected drafts lie past the
sequence's end, where nothing reads them, and a later step overwrites them.
"""

from collections.abc import Callable
from dataclasses import replace

from graphfence.inference.scheduling.drafting import Backoff, Drafting, drafts_for
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS, Chunk
from graphfence.inference.scheduling.scheduler import Scheduler, Step, admission_of
from graphfence.inference.scheduling.sequences import Owner, RunningSequence


class SpeculativeScheduler(Scheduler[Owner]):
    """Once the tokens of a step with drafts are confirmed, call `finish_drafts` with it."""

    def __init__(
        self,
        drafting: Drafting,
        page_tokens: int,
        pages: int,
        grow: Callable[[int], int] | None = None,
        slots: int = SLOTS,
        step_tokens: int = STEP_TOKENS,
        windows: tuple[int, ...] = (0,),
        pages_per_state: int = 0,
        rope_switch: int = 0,
    ) -> None:
        super().__init__(
            page_tokens, pages, grow, slots, step_tokens, windows, pages_per_state, rope_switch
        )
        self._drafting, self._backoff = drafting, Backoff(drafting)
        self._overshot: list[RunningSequence[Owner]] = []

    def plan(self) -> Step[Owner] | None:
        if (step := super().plan()) is None:
            return None
        plan, batch = step.plan, step.choosing
        if overshot := [running for running in self._overshot if running.live]:
            plan = plan._replace(
                admissions=(*plan.admissions, *map(admission_of, overshot)),
                rewinds=tuple((running.slot, running.sequence.tokens[-1]) for running in overshot),
            )
        self._overshot = []
        drafts = 0 if plan.chunks else self._drafts(batch)
        if drafts and self._drafting.model_cost:
            plan = plan._replace(catch_up=self._catch_up(batch))
            drafts *= not any(map(self._draft_lag, batch))
        if drafts:
            self._backoff.spend()
            for running in batch:
                self._reserve(running, drafts)
                self._tables.allocate(running, running.planned)
            plan = plan._replace(pages=tuple(self._tables.entries), drafts=drafts)
            if self.states is not None:
                latest = {each.slot: each for each in (*plan.states, *self.states.changes())}
                plan = plan._replace(states=tuple(latest.values()))
        for running in batch:
            running.drafts = drafts > 0
        return step if plan is step.plan else replace(step, plan=plan)

    def finish_drafts(self, step: Step[Owner], accepted: list[int], confirmed: list[int]) -> int:
        """Takes back the rejected drafts, and returns how many tokens drafting gained.

        For each sequence, `accepted` counts the tokens that the device accepted, and `confirmed`
        those that the host kept. A sequence that kept fewer can go on only if it has no other step
        in flight.
        """
        width = 1 + step.plan.drafts
        for running, offered, kept in zip(step.choosing, accepted, confirmed, strict=True):
            if not running.live:
                continue
            running.planned -= width - kept
            running.unconfirmed -= width - kept
            # The draft model never computes its own last draft, and its recurrent state stays where
            # the step began.
            behind = 2 + kept * self._drafting.recurrent
            self._note_drafted(running, len(running.sequence.tokens) - behind)
            if kept < offered:
                self._overshot.append(running)
        gained = sum(max(kept - 1, 0) for kept in confirmed)
        # A step whose sequences had all ended says nothing about the quality of the drafts.
        if sequences := sum(kept > 0 for kept in confirmed):
            self._backoff.earn(sequences, step.plan.drafts, gained)
        else:
            self._backoff.refund()
        return gained

    def _waits_for_mask(self, running: RunningSequence[Owner]) -> bool:
        """The host may keep fewer drafts than the device, so a grammar has one step in flight."""
        return running.unconfirmed > 0 or super()._waits_for_mask(running)

    def _drafts(self, batch: list[RunningSequence[Owner]]) -> int:
        """How many tokens to draft for each of these decodes. Drafts never cause a preemption."""
        drafts = drafts_for(len(batch), self._drafting.tokens)
        if not drafts or not any(map(_may_gain, batch)):
            return 0
        if batch[0].planned + drafts > self._drafting.context:
            return 0
        if any(self._passes_rope_switch(each.sequence, each.planned + drafts) for each in batch):
            return 0
        lag = sum(map(self._draft_lag, batch)) if self._drafting.model_cost else 0
        # To catch up, the draft model needs all but the last two tokens to be on the host.
        if lag and any(
            self._draft_lag(running) and running.planned - 2 > len(running.sequence.tokens)
            for running in batch
        ):
            return 0
        if not self._backoff.allows(len(batch), drafts, lag):
            return 0
        pages = 0
        for running in batch:
            if missing := self._tables.missing(running, running.planned + drafts):
                self._tables.free_passed(running)
                pages += missing
        if pages:
            self._make_room(pages)
        return drafts if pages <= self.pages.free else 0

    def _draft_lag(self, running: RunningSequence[Owner]) -> int:
        """How many of its tokens the draft model must prefill before this step can draft."""
        if running.drafts:
            return 0
        size = self._page_tokens
        while running.drafted // size < running.hashed_pages and (
            running.pages[running.drafted // size] in self.pages.drafted
        ):
            running.drafted += size - running.drafted % size
        return max(0, running.planned - 2 - running.drafted)

    def _catch_up(self, batch: list[RunningSequence[Owner]]) -> tuple[Chunk, ...]:
        chunks, budget = [], self._step_tokens
        for running in batch:
            if count := min(self._draft_lag(running), budget):
                tokens = running.sequence.tokens[running.drafted : running.drafted + count]
                chunks.append(Chunk(running.slot, running.drafted, tuple(tokens), False))
                self._note_drafted(running, running.drafted + count)
                budget -= count
        return tuple(chunks)

    def _note_drafted(self, running: RunningSequence[Owner], tokens: int) -> None:
        size = self._page_tokens
        # Another sequence can skip these pages, unless it needs the recurrent state after them.
        if not self._drafting.recurrent:
            self.pages.drafted.update(running.pages[running.drafted // size : tokens // size])
        running.drafted = max(running.drafted, tokens)


def _may_gain(running: RunningSequence[Owner]) -> bool:
    sequence = running.sequence
    return running.planned + 1 < sequence.end and sequence.request.keeps_drafts
