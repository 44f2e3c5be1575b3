"""A runner that also drafts tokens, verifies them in one pass, and keeps the right ones.

A draft draws with the target's noise, and is kept exactly when it is the target's own choice. Each
row of such a step chooses in a spare slot, which has its sequence's settings and its own position.
"""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.drafting import reference as reference_drafting
from graphfence.inference.kernels.drafting.ops import DraftOps
from graphfence.inference.kernels.ops import REACHES
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime import slots
from graphfence.inference.runtime.buffers import StepInputs
from graphfence.inference.runtime.modes import BoundStep, Eager
from graphfence.inference.runtime.page_layout import by_window
from graphfence.inference.runtime.passes import Passes
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.runtime.steps import ALL_NEEDS, SamplingFlags
from graphfence.inference.scheduling.drafting import (
    DROPPED,
    VERIFIED_ROWS,
    drafts_for,
    padded_batch,
)
from graphfence.inference.scheduling.plan import Plan


@dataclass(frozen=True, slots=True)
class Draft:
    """What a rank needs to make a `Speculator`. It can be pickled."""

    tokens: int
    weights: Weights | None = None


class Speculator(Runner):
    """It drafts up to `most` tokens: with the `draft` model, or else from the sequence's own text.

    The draft model's cache has the same pages as the target's.
    """

    _spare_slots = VERIFIED_ROWS

    def __init__(self, decoder: Decoder, mode: Eager, most: int, draft: Decoder | None) -> None:
        layout = by_window(decoder.spec)
        # Drafts need the whole text, and a draft model a page for each of the target's.
        super().__init__(decoder, mode, layout=None if draft or layout.windows[0] else layout)
        self._most, self._ops, self._draft = most, _ops(decoder.device), None
        with self._working():
            self.cache.keep_history()
            if draft is not None:
                self._draft = Passes(draft, mode, self.slots, self.cache.for_draft(draft))

    def _fill(self, plan: Plan) -> None:
        if not plan.drafts:
            return super()._fill(plan)
        self._buffers.seat(plan.decodes)
        if self._draft is not None:
            self._draft.buffers.seat(())

    def _step(self, plan: Plan) -> int:
        if plan.catch_up:
            assert self._draft is not None
            self._steady = None
            buffers = self._draft.buffers
            buffers.fill(Plan(chunks=plan.catch_up))
            size = buffers.size(sum(len(chunk.tokens) for chunk in plan.catch_up), True)
            self._run(*self._catching_up(self._draft, size))
        if not plan.drafts:
            return super()._step(plan)
        self._prepare(plan)
        seats = len(plan.decodes)
        seats = padded_batch(seats) if self._buffers.pads else seats
        reach = self._buffers.reach(seats, plan.longest + plan.drafts)
        for shape, call in self._drafted(seats, plan.drafts, reach, self._needs):
            self._run(shape, call)
        return self._buffers.size(seats * (1 + plan.drafts))

    def _warm_up(self) -> None:
        super()._warm_up()
        shapes = self._buffers.shapes()
        if self._draft is not None:
            self._draft.buffers.fill(Plan())
            for size in dict.fromkeys(self._buffers.size(size, True) for size, _ in shapes):
                self._warm(*self._catching_up(self._draft, size))
        self._fill(Plan(drafts=1))
        if self._buffers.pads:
            powers = range(VERIFIED_ROWS.bit_length() - 1, 0, -1)
            alone = [shape for shape in shapes if shape[0] == 1]
            shapes = [(1 << power, REACHES[-1]) for power in powers] + alone
        for (seats, reach), needs in itertools.product(shapes, ALL_NEEDS):
            if drafts := drafts_for(seats, self._most):
                for shape, call in self._drafted(seats, drafts, reach, needs):
                    self._warm(shape, call)

    def _catching_up(self, draft: Passes, size: int) -> tuple[Hashable, BoundStep]:
        def call() -> None:
            draft.forward(size, REACHES[-1])

        return ("catch up", size), call

    def _drafted(
        self, seats: int, drafts: int, reach: int, needs: SamplingFlags
    ) -> Iterator[tuple[Hashable, BoundStep]]:
        if self._draft is not None:
            # The tables of penalties have the target's columns.
            alike = self._draft.decoder.vocabulary_widths == self.decoder.vocabulary_widths
            own = SamplingFlags(needs.draws, needs.cuts, needs.adjusts and alike)
            propose = partial(self._propose, self._draft, seats, drafts, reach, own)
            yield ("draft", seats, drafts, reach, own), propose
        yield ("verify", seats, drafts, needs), partial(self._verify, seats, drafts, needs)

    def _propose(
        self, draft: Passes, seats: int, drafts: int, reach: int, needs: SamplingFlags
    ) -> None:
        """Leaves the batch to verify in the target's buffers."""
        newest, group, buffers = None, self.decoder.group, draft.buffers
        adjustments = self._adjusting() if needs.adjusts else None
        if adjustments is not None:
            so_far = self.slots.last_tokens.new_full((buffers.size(2 * seats), drafts), -1)
        for index in range(drafts):
            # The model never took in its last draft of the step before, which may have been kept.
            offset, count = (index, 1) if index else (-1, 2)
            given = self._lay_out(draft, seats, newest, offset, count)
            size, held = len(given.slots), self.decoder.shard.vocabulary
            if adjustments is not None:
                if newest is not None:
                    so_far[:seats, index] = newest[:seats]
                slots.adjust_drafts(adjustments, given.slots, so_far[:size], held)
            hidden = draft.forward(size, reach if size == 1 else REACHES[-1])
            draft.choose(hidden, needs, adjustments)
            chosen = buffers.choosing(size).chosen
            if draft.decoder.group.size < group.size:
                # Each rank has the whole draft model, and they might round differently.
                chosen = group.stack(chosen)[0]
            newest = chosen[count - 1 :: count]
        self._lay_out(self._model, seats, newest, 0, 1 + drafts)

    def _verify(self, seats: int, drafts: int, needs: SamplingFlags) -> None:
        buffers, cache, width = self._buffers, self.cache, 1 + drafts
        last = self.slots.last_tokens, self.slots.last_positions
        if self._draft is None:
            assert cache.history is not None
            self._ops.look_up(buffers.seats(seats), *last, cache.tables[0], cache.history, drafts)
            self._lay_out(self._model, seats, None, 0, width)
        size = buffers.size(seats * width)
        reach, held = REACHES[-1], self.decoder.shard.vocabulary
        given, chosen = buffers.given(size, reach), buffers.choosing(size).chosen
        if needs.adjusts:
            row = torch.arange(size, device=chosen.device)
            precedes = (row <= row[:, None]) & (row > row[:, None] // width * width)
            so_far = torch.where(precedes, given.tokens, -1)
            slots.adjust_drafts(self._adjusting(), given.slots, so_far, held)
        self._choose(self._model.forward(size, reach), needs)
        self._ops.accept(buffers.seats(seats), width, given.tokens, chosen, *last, DROPPED)
        if needs.adjusts:
            slots.count_kept(self._adjusting(), given.slots, chosen, held)

    def _lay_out(
        self, model: Passes, seats: int, newest: Tensor | None, offset: int, count: int
    ) -> StepInputs:
        size, cache, own = model.buffers.size(seats * count), self.cache, self.slots
        given = model.buffers.given(size, REACHES[-1])
        assert cache.history is not None
        self._ops.lay_out(
            *(self._buffers.seats(seats), newest, offset, count, cache.tables[0], cache.history),
            (own.last_tokens, own.last_positions, own.noise_keys, own.settings),
            slots.FIRST_SPARE,
            (given.tokens, given.positions, given.slots, given.layout),
        )
        return given


def _ops(device: torch.device) -> DraftOps:
    if device.type != "cuda":
        return reference_drafting
    # Triton comes only with CUDA builds of PyTorch.
    from graphfence.inference.kernels.drafting import tuned as drafting

    return drafting
