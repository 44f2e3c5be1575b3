"""Proposers guess the next tokens of each sequence, for the `Speculator` to verify."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.drafting import reference
from graphfence.inference.kernels.drafting.ops import DraftOps
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime import slots
from graphfence.inference.runtime.buffers import ANY_CONTEXT, StepInputs
from graphfence.inference.runtime.modes import Calls
from graphfence.inference.runtime.passes import Passes, SamplingFlags
from graphfence.inference.scheduling.plan import Chunk, Plan


@dataclass(frozen=True, slots=True)
class Draft:
    """What a rank needs to make its proposer. Without `weights` it proposes n-grams."""

    # The most tokens to draft for a sequence in one step.
    tokens: int
    weights: Weights | None = None


class DraftStep(NamedTuple):
    """The shape of a step that drafts."""

    # The number of sequences, with padding, and the number of drafts for each.
    sequences: int
    drafts: int
    # The context bucket: see `Buffers.context_bucket`.
    bucket: int
    flags: SamplingFlags


class Proposer(ABC):
    """Works on the device alone, so that it can be captured and the host never waits for it."""

    def __init__(self, target: Passes, max_tokens: int) -> None:
        self.target, self.max_tokens = target, max_tokens
        self.ops = _draft_ops(target.decoder.device)
        target.cache.allow_drafts(max_tokens)

    @abstractmethod
    def propose(self, step: DraftStep) -> None:
        """Lays out each sequence's last token and its drafts in the target's buffers."""

    def graph_key(self, step: DraftStep) -> Hashable | None:
        """The key of the CUDA graph for `propose`, or None to run in the graph that verifies."""
        return None

    def prepare(self) -> None:  # noqa: B027 (most proposers have nothing to do here)
        """Resets its own buffers, if it has any, when the batch has changed."""

    def catch_up(self, chunks: tuple[Chunk, ...], size: int = 0) -> Calls:
        """The calls that prefill its own cache, if it has one, padded to at least `size` tokens."""
        return {}

    def _lay_out(
        self, model: Passes, sequences: int, *, newest: Tensor | None, offset: int, count: int
    ) -> StepInputs:
        """Writes `count` tokens of each sequence into `model`'s buffers: see `DraftOps.lay_out`."""
        cache, own = self.target.cache, self.target.slots
        inputs = model.buffers.inputs(model.buffers.padded_size(sequences * count), ANY_CONTEXT)
        assert cache.history is not None
        self.ops.lay_out(
            self.target.buffers.drafting_slots(sequences),
            newest,
            offset,
            count,
            cache.tables[0],
            cache.history,
            (own.last_tokens, own.last_positions, own.noise_keys, own.settings),
            cache.layout.limits.first_spare,
            (inputs.tokens, inputs.positions, inputs.slots, inputs.layout),
        )
        return inputs


class NgramProposer(Proposer):
    """Proposes what followed the sequence's last few tokens earlier in its own text."""

    def propose(self, step: DraftStep) -> None:
        target, cache = self.target, self.target.cache
        assert cache.history is not None
        self.ops.look_up(
            target.buffers.drafting_slots(step.sequences),
            target.slots.last_tokens,
            target.slots.last_positions,
            cache.tables[0],
            cache.history,
            step.drafts,
        )
        self._lay_out(target, step.sequences, newest=None, offset=0, count=1 + step.drafts)


class ModelProposer(Proposer):
    """Proposes what a smaller model samples, with the same noise as the target will use.

    The draft model's cache uses the target's page table, with one page for each of the target's.
    """

    def __init__(self, target: Passes, max_tokens: int, decoder: Decoder) -> None:
        super().__init__(target, max_tokens)
        cache = target.cache.for_draft(decoder)
        self._model = Passes(decoder, target.mode, cache, target.slots, target.adjustments)
        self._recurrent = cache.layout.pages_per_state > 0

    def graph_key(self, step: DraftStep) -> Hashable:
        return "draft", step._replace(flags=self._own(step.flags))

    def prepare(self) -> None:
        self._model.buffers.fill_for_drafts(())

    def catch_up(self, chunks: tuple[Chunk, ...], size: int = 0) -> Calls:
        model, tokens = self._model, sum(len(chunk.tokens) for chunk in chunks)
        model.buffers.fill(Plan(chunks=chunks))
        size = model.buffers.padded_size(max(size, tokens), prefills=True)

        def prefill() -> None:
            model.forward(size, ANY_CONTEXT)

        return {("catch up", size): prefill}

    def propose(self, step: DraftStep) -> None:
        target, model, sequences = self.target, self._model, step.sequences
        flags, group, newest = self._own(step.flags), target.decoder.group, None
        if flags.adjusts:
            shape = model.buffers.padded_size(2 * sequences), step.drafts
            so_far = target.slots.last_tokens.new_full(shape, -1)
        for index in range(step.drafts):
            # The first pass goes back one token, since the model never computed the last draft of
            # the step before, which may have been accepted. With recurrent layers every pass starts
            # there, because a pass makes all that lies before it a part of their state for good.
            offset, count = (-1, 2 + index) if self._recurrent or not index else (index, 1)
            inputs = self._lay_out(model, sequences, newest=newest, offset=offset, count=count)
            size = len(inputs.slots)
            if flags.adjusts:
                if newest is not None:
                    so_far[:sequences, index] = newest[:sequences]
                held = target.decoder.shard.vocabulary
                rows = so_far[:size]
                if count > 2:
                    rows = so_far[torch.arange(size, device=so_far.device) // count]
                first_spare = target.cache.layout.limits.first_spare
                slots.adjust_drafts(target.adjustments(), inputs.slots, rows, held, first_spare)
            model.sample(model.forward(size, step.bucket if size == 1 else ANY_CONTEXT), flags)
            tokens = model.buffers.sampled_rows(size).tokens
            if model.decoder.group.size < group.size:
                # Each rank runs the whole draft model and may round differently, so rank 0 decides.
                tokens = group.stack(tokens)[0]
            newest = tokens[count - 1 :: count]
        self._lay_out(target, sequences, newest=newest, offset=0, count=1 + step.drafts)

    def _own(self, flags: SamplingFlags) -> SamplingFlags:
        # The penalties' tables fit the draft model only if its vocabulary is split alike.
        alike = self._model.decoder.vocabulary_widths == self.target.decoder.vocabulary_widths
        return SamplingFlags(flags.draws, flags.cuts, adjusts=flags.adjusts and alike)


def _draft_ops(device: torch.device) -> DraftOps:
    if device.type != "cuda":
        return reference
    # Triton comes only with CUDA builds of PyTorch.
    from graphfence.inference.kernels.drafting import tuned

    return tuned
