"""Speculative decoding: verifies a proposer's drafts in one forward pass of the target model.

A draft is accepted exactly when it is the token that the target samples at that position, so the
output is that of plain decoding. Each row of the step samples in a spare slot, which has its
sequence's settings and its own position.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from graphfence.inference.runtime import slots
from graphfence.inference.runtime.buffers import ANY_CONTEXT
from graphfence.inference.runtime.modes import Calls
from graphfence.inference.runtime.passes import ALL_FLAGS, SamplingFlags
from graphfence.inference.runtime.proposers import DraftStep, Proposer
from graphfence.inference.scheduling.drafting import (
    DROPPED,
    VERIFIED_ROWS,
    drafts_for,
    padded_batch,
)
from graphfence.inference.scheduling.plan import Plan


class Speculator:
    """Turns a plan with drafts into calls, which the `Runner` runs like those of any other step."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer, self._target = proposer, proposer.target

    def fill(self, plan: Plan) -> None:
        self._target.buffers.fill_for_drafts(plan.decodes)
        self.proposer.prepare()

    def calls(self, plan: Plan, flags: SamplingFlags) -> tuple[Calls, int]:
        """The calls of a step, and the number of its rows that sample, with padding."""
        buffers = self._target.buffers
        sequences = padded_batch(len(plan.decodes)) if buffers.pads else len(plan.decodes)
        bucket = buffers.context_bucket(sequences, plan.longest + plan.drafts)
        step = DraftStep(sequences, plan.drafts, bucket, flags)
        return self._calls(step), buffers.padded_size(sequences * (1 + plan.drafts))

    def warm_up_calls(self) -> Iterator[Calls]:
        """Yields the calls of every shape, each with the buffers filled with padding for it."""
        shapes = self._target.buffers.shapes()
        for size, _ in shapes:
            yield self.proposer.catch_up((), size)
        self.fill(Plan())
        if self._target.buffers.pads:
            powers = range(VERIFIED_ROWS.bit_length() - 1, 0, -1)
            batch_one = [shape for shape in shapes if shape[0] == 1]
            shapes = [(1 << power, ANY_CONTEXT) for power in powers] + batch_one
        for (sequences, bucket), flags in itertools.product(shapes, ALL_FLAGS):
            if drafts := drafts_for(sequences, self.proposer.max_tokens):
                yield self._calls(DraftStep(sequences, drafts, bucket, flags))

    def _calls(self, step: DraftStep) -> Calls:
        key = self.proposer.graph_key(step)
        calls: Calls = {} if key is None else {key: partial(self.proposer.propose, step)}
        verify = partial(self._verify, step, proposes=key is None)
        return calls | {("verify", step.sequences, step.drafts, step.flags): verify}

    def _verify(self, step: DraftStep, proposes: bool) -> None:
        if proposes:
            self.proposer.propose(step)
        target, buffers, width = self._target, self._target.buffers, 1 + step.drafts
        size, held = buffers.padded_size(step.sequences * width), target.decoder.shard.vocabulary
        inputs, sampled = buffers.inputs(size, ANY_CONTEXT), buffers.sampled_rows(size).tokens
        if step.flags.adjusts:
            # A row's penalties count the drafts up to it in its own sequence.
            row = torch.arange(size, device=sampled.device)
            precedes = (row <= row[:, None]) & (row > row[:, None] // width * width)
            so_far = torch.where(precedes, inputs.tokens, -1)
            first_spare = target.cache.layout.limits.first_spare
            slots.adjust_drafts(target.adjustments(), inputs.slots, so_far, held, first_spare)
        target.sample(target.forward(size, ANY_CONTEXT), step.flags)
        self.proposer.ops.accept(
            buffers.drafting_slots(step.sequences),
            width,
            inputs.tokens,
            sampled,
            target.slots.last_tokens,
            target.slots.last_positions,
            DROPPED,
        )
        if step.flags.adjusts:
            slots.count_accepted(target.adjustments(), inputs.slots, sampled, held)
