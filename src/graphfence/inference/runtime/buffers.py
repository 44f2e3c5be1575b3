"""The static buffers for a step's inputs and results. CUDA graphs need their addresses fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphfence.inference.kernels.batch import (
    CONTEXT_BUCKETS,
    MAX_SPLITS,
    PAGE_TOKENS,
    QUERY_BLOCK_TOKENS,
    SMALL_BATCH,
)
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.transfers import staged
from graphfence.inference.scheduling.limits import StepLimits
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS, Plan
from graphfence.inference.scheduling.request import MAX_LOGPROBS

# On a GPU a batch is padded to one of these sizes, which limits the number of graphs and kernels.
SIZES = (1, 8, 16, 32, *range(SMALL_BATCH, SLOTS, 64), *range(SLOTS, STEP_TOKENS + 1, 128))
# The context bucket that serves a context of any length.
ANY_CONTEXT = CONTEXT_BUCKETS[-1]
# The rows of the one tensor that a step uploads.
_TOKENS, _POSITIONS, _SLOTS, _LAYOUT, _SAMPLED_INDEX, _SAMPLED_SLOTS = range(6)


@dataclass(frozen=True, slots=True)
class StepInputs:
    """The input of `AttentionOps.locate`. A decode has position -1, as its slot holds its token."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    layout: Tensor
    arrivals: Tensor
    # `Batch.first_pages` for each page table.
    first_pages: list[Tensor]


@dataclass(frozen=True, slots=True)
class SampledRows:
    """A row for each token to sample: its index in the batch, its slot, and the results."""

    index: Tensor
    slots: Tensor
    tokens: Tensor
    # As `logprobs.logprobs` lays them out.
    logprobs: Tensor


class Buffers:
    """Every tensor that a step will read is first passed to `adopt`: see `Eager.adopt`."""

    def __init__(
        self, decoder: Decoder, adopt: Callable[..., None], tables: int, limits: StepLimits
    ) -> None:
        self._device, self._adopt, self._limits = decoder.device, adopt, limits
        integers = torch.zeros(0, dtype=torch.int32, device=decoder.device)
        self._inputs = integers.new_zeros((6, STEP_TOKENS))
        self._layout = self._inputs[_LAYOUT].detach()
        heads = max(len(decoder.shard.heads(layer.mixer.heads)) for layer in decoder.spec.layers)
        self._arrivals = integers.new_zeros(MAX_SPLITS * heads)
        self._first_pages = [integers.new_zeros(ANY_CONTEXT // PAGE_TOKENS) for _ in range(tables)]
        self._tokens = integers.new_zeros(SLOTS)
        self._logprobs = integers.new_zeros((SLOTS, 1 + 2 * MAX_LOGPROBS), dtype=torch.float32)
        # This carries the residual stream from a step's first graph to its second.
        self.hidden = self._logprobs.new_empty((STEP_TOKENS, decoder.spec.hidden_size))
        self._input_views: dict[tuple[int, int], StepInputs] = {}
        self._sampled_views: dict[int, SampledRows] = {}
        adopt(self._layout)
        adopt(self._arrivals)

    @property
    def pads(self) -> bool:
        return self._device.type == "cuda"

    def padded_size(self, tokens: int, prefills: bool = False) -> int:
        """A prefill is padded beyond a small batch, so that no prompt compiles new kernels."""
        if not self.pads:
            return tokens
        least = max(tokens, SMALL_BATCH + 1) if prefills else tokens
        return next(size for size in SIZES if size >= least)

    def context_bucket(self, size: int, longest: int) -> int:
        """A batch-1 decode has a graph for each of a few context lengths. This picks one."""
        if size > 1 or not self.pads:
            return ANY_CONTEXT
        return next((bucket for bucket in CONTEXT_BUCKETS if bucket >= longest), ANY_CONTEXT)

    def shapes(self) -> list[tuple[int, int]]:
        """Every (size, context bucket) that is captured or compiled on its own, largest first."""
        if not self.pads:
            return [(2, ANY_CONTEXT), (1, ANY_CONTEXT)]
        batches = [(size, ANY_CONTEXT) for size in SIZES[:0:-1] if size <= self._limits.tokens]
        return batches + [(1, bucket) for bucket in CONTEXT_BUCKETS]

    def inputs(self, size: int, bucket: int) -> StepInputs:
        if (size, bucket) not in self._input_views:
            rows = (self._first(self._inputs[row], size) for row in (_TOKENS, _POSITIONS, _SLOTS))
            tokens, positions, slots = rows
            pages = [self._first(each, bucket // PAGE_TOKENS) for each in self._first_pages]
            inputs = StepInputs(tokens, positions, slots, self._layout, self._arrivals, pages)
            self._input_views[size, bucket] = inputs
        return self._input_views[size, bucket]

    def sampled_rows(self, size: int) -> SampledRows:
        if size not in self._sampled_views:
            index, slots = self._inputs[_SAMPLED_INDEX], self._inputs[_SAMPLED_SLOTS]
            whole = (index, slots, self._tokens, self._logprobs)
            self._sampled_views[size] = SampledRows(
                *(self._first(tensor, size) for tensor in whole)
            )
        return self._sampled_views[size]

    def fill(self, plan: Plan) -> None:
        """Uploads the inputs of a step without drafts."""
        inputs = np.zeros(self._inputs.shape, np.int32)
        at = len(plan.decodes)
        inputs[_POSITIONS, :at] = -1
        inputs[_SLOTS, :at] = plan.decodes
        sampled, tiles = list(range(at)), []
        for chunk in plan.chunks:
            count = len(chunk.tokens)
            inputs[_TOKENS, at : at + count] = chunk.tokens
            inputs[_POSITIONS, at : at + count] = np.arange(chunk.position, chunk.position + count)
            inputs[_SLOTS, at : at + count] = chunk.slot
            for before in range(0, count, QUERY_BLOCK_TOKENS):
                tiles.append((at + before, min(QUERY_BLOCK_TOKENS, count - before)))
            at += count
            sampled += [at - 1] * chunk.chooses
        # Attention works through a chunk in tiles. Those with the longest context start first.
        tiles.sort(key=lambda tile: -inputs[_POSITIONS, tile[0]])
        layout = [len(plan.decodes), len(tiles), *(number for tile in tiles for number in tile)]
        inputs[_LAYOUT, : len(layout)] = layout
        inputs[_SAMPLED_INDEX, : len(sampled)] = sampled
        inputs[_SAMPLED_SLOTS, : len(sampled)] = inputs[_SLOTS, sampled]
        self._inputs.copy_(staged(inputs, self._device), non_blocking=True)

    def fill_for_drafts(self, decodes: Sequence[int]) -> None:
        """Uploads only the sequences' slots. The proposer lays out their rows on the device."""
        inputs = np.zeros(self._inputs.shape, np.int32)
        inputs[_SAMPLED_INDEX, : len(decodes)] = decodes
        inputs[_SAMPLED_SLOTS, :SMALL_BATCH] = self._limits.first_spare + np.arange(SMALL_BATCH)
        self._inputs.copy_(staged(inputs, self._device), non_blocking=True)

    def drafting_slots(self, count: int) -> Tensor:
        """The slots that `fill_for_drafts` uploaded, and then zeros for padding."""
        return self._inputs[_SAMPLED_INDEX, :count]

    def _first(self, tensor: Tensor, size: int) -> Tensor:
        # The view is detached, or torch.compile would also guard on the shape of its base.
        view = tensor[:size].detach()
        self._adopt(view, 0)
        return view
