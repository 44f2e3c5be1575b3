"""The end of a step: the best of the ranks' candidates becomes the next input."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options
from graphfence.inference.kernels.sampling.best_token import best_of


@custom_op(returns_nothing, mutates=["last_tokens", "last_positions", "chosen"])
def advance(
    candidates: Tensor, slots: Tensor, last_tokens: Tensor, last_positions: Tensor, chosen: Tensor
) -> None:
    ranks, batch, _ = candidates.shape
    _advance[(batch,)](
        *(candidates.contiguous(), slots, last_tokens, last_positions, chosen),
        *(ranks, triton.next_power_of_2(ranks)),
        num_warps=1,
        **launch_options(slots.device),
    )


@triton.jit
def _advance(
    candidates: tl.tensor,
    slots: tl.tensor,
    last_tokens: tl.tensor,
    last_positions: tl.tensor,
    chosen: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, rank = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    position = tl.load(last_positions + slot)
    score, token = best_of(candidates + (rank * tl.num_programs(0) + row) * 2, rank < RANKS)
    token = tl.where(tl.abs(score) < float("inf"), token, -1.0).to(tl.int32)
    tl.store(chosen + row, token)
    tl.store(last_tokens + slot, token, mask=slot > 0)
    tl.store(last_positions + slot, position + 1, mask=slot > 0)
