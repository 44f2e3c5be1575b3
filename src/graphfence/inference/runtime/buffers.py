"""A step's inputs and results, at addresses that stay put for captured graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphfence.inference.kernels.ops import (
    MAX_SPLITS,
    PAGE_TOKENS,
    PIECE_TOKENS,
    REACHES,
    SMALL_BATCH,
)
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.slots import FIRST_SPARE
from graphfence.inference.runtime.transfers import staged
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS, Plan
from graphfence.inference.scheduling.request import MAX_LOGPROBS

# A GPU runs only these sizes of a batch, which bounds its graphs and its compiled kernels.
SIZES = (1, 8, 16, 32, *range(SMALL_BATCH, SLOTS, 64), *range(SLOTS, STEP_TOKENS + 1, 128))
_TOKENS, _POSITIONS, _SLOTS, _LAYOUT, _CHOOSING_INDEX, _CHOOSING_SLOTS = range(6)


@dataclass(frozen=True, slots=True)
class StepInputs:
    """A `Batch` before it is located: a decode has position -1, and its token is in its slot."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    layout: Tensor
    arrivals: Tensor
    # For each page table.
    first_pages: list[Tensor]


@dataclass(frozen=True, slots=True)
class Choosing:
    """A row for each token to choose: its place in the batch, its slot, and the results."""

    index: Tensor
    slots: Tensor
    chosen: Tensor
    # See `scores.score`.
    scores: Tensor


class Buffers:
    """`adopt` is shown each tensor that a step will see, with its dimension that varies, if any."""

    def __init__(self, decoder: Decoder, adopt: Callable[..., None], tables: int) -> None:
        self._device, self._adopt = decoder.device, adopt
        integers = torch.zeros(0, dtype=torch.int32, device=decoder.device)
        self._inputs = integers.new_zeros((6, STEP_TOKENS))
        self._layout = self._inputs[_LAYOUT].detach()
        heads = max(len(decoder.shard.heads(layer.mixer.heads)) for layer in decoder.spec.layers)
        self._arrivals = integers.new_zeros(MAX_SPLITS * heads)
        self._first_pages = [integers.new_zeros(REACHES[-1] // PAGE_TOKENS) for _ in range(tables)]
        self._chosen = integers.new_zeros(SLOTS)
        self._scores = integers.new_zeros((SLOTS, 1 + 2 * MAX_LOGPROBS), dtype=torch.float32)
        # Carries the residual stream from a step's first graph to its second.
        self.hidden = self._scores.new_empty((STEP_TOKENS, decoder.spec.hidden_size))
        self._given: dict[tuple[int, int], StepInputs] = {}
        self._choosing: dict[int, Choosing] = {}
        adopt(self._layout)
        adopt(self._arrivals)

    @property
    def pads(self) -> bool:
        return self._device.type == "cuda"

    def size(self, tokens: int, chunked: bool = False) -> int:
        """Chunks never take the small batch's kernels, so no prompt length compiles new ones."""
        if not self.pads:
            return tokens
        least = max(tokens, SMALL_BATCH + 1) if chunked else tokens
        return next(size for size in SIZES if size >= least)

    def reach(self, size: int, longest: int) -> int:
        if size > 1 or not self.pads:
            return REACHES[-1]
        return next((reach for reach in REACHES if reach >= longest), REACHES[-1])

    def shapes(self) -> list[tuple[int, int]]:
        """Every size and reach that needs a graph or a compilation of its own, largest first."""
        if not self.pads:
            return [(2, REACHES[-1]), (1, REACHES[-1])]
        return [(size, REACHES[-1]) for size in SIZES[:0:-1]] + [(1, reach) for reach in REACHES]

    def given(self, size: int, reach: int) -> StepInputs:
        if (size, reach) not in self._given:
            rows = (self._first(self._inputs[row], size) for row in (_TOKENS, _POSITIONS, _SLOTS))
            tokens, positions, slots = rows
            pages = [self._first(each, reach // PAGE_TOKENS) for each in self._first_pages]
            shared = self._layout, self._arrivals, pages
            self._given[size, reach] = StepInputs(tokens, positions, slots, *shared)
        return self._given[size, reach]

    def choosing(self, size: int) -> Choosing:
        if size not in self._choosing:
            index, slots = self._inputs[_CHOOSING_INDEX], self._inputs[_CHOOSING_SLOTS]
            whole = (index, slots, self._chosen, self._scores)
            self._choosing[size] = Choosing(*(self._first(tensor, size) for tensor in whole))
        return self._choosing[size]

    def fill(self, plan: Plan) -> None:
        inputs = np.zeros(self._inputs.shape, np.int32)
        at = len(plan.decodes)
        inputs[_POSITIONS, :at] = -1
        inputs[_SLOTS, :at] = plan.decodes
        choosing, pieces = list(range(at)), []
        for chunk in plan.chunks:
            count = len(chunk.tokens)
            inputs[_TOKENS, at : at + count] = chunk.tokens
            inputs[_POSITIONS, at : at + count] = np.arange(chunk.position, chunk.position + count)
            inputs[_SLOTS, at : at + count] = chunk.slot
            for before in range(0, count, PIECE_TOKENS):
                pieces.append((at + before, min(PIECE_TOKENS, count - before)))
            at += count
            choosing += [at - 1] * chunk.chooses
        # The piece with the most to attend to starts first.
        pieces.sort(key=lambda piece: -inputs[_POSITIONS, piece[0]])
        layout = [len(plan.decodes), len(pieces), *(number for piece in pieces for number in piece)]
        inputs[_LAYOUT, : len(layout)] = layout
        inputs[_CHOOSING_INDEX, : len(choosing)] = choosing
        inputs[_CHOOSING_SLOTS, : len(choosing)] = inputs[_SLOTS, choosing]
        self._inputs.copy_(staged(inputs, self._device), non_blocking=True)

    def seat(self, decodes: Sequence[int]) -> None:
        """For a step that drafts: the device lays out its rows, which choose in spare slots."""
        inputs = np.zeros(self._inputs.shape, np.int32)
        inputs[_CHOOSING_INDEX, : len(decodes)] = decodes
        inputs[_CHOOSING_SLOTS, :SMALL_BATCH] = FIRST_SPARE + np.arange(SMALL_BATCH)
        self._inputs.copy_(staged(inputs, self._device), non_blocking=True)

    def seats(self, count: int) -> Tensor:
        return self._inputs[_CHOOSING_INDEX, :count]

    def _first(self, tensor: Tensor, size: int) -> Tensor:
        # Detached, or torch.compile would also guard on the shape of the base.
        view = tensor[:size].detach()
        self._adopt(view, 0)
        return view
