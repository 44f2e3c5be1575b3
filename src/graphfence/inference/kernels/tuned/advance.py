"""The end of a step: the best of the ranks' candidates becomes the next input."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.tuned.best_token import best_of
from graphfence.inference.kernels.tuned.dependent import await_inputs, launch_options


@custom_op(returns_nothing, mutates=["tokens", "positions"])
def advance(candidates: Tensor, tokens: Tensor, positions: Tensor) -> None:
    ranks, batch, _ = candidates.shape
    _advance[(batch,)](
        *(candidates.contiguous(), tokens, positions, ranks, triton.next_power_of_2(ranks)),
        num_warps=1,
        **launch_options(tokens.device),
    )


@triton.jit
def _advance(
    candidates: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, rank = tl.program_id(0), tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    score, token = best_of(candidates + (rank * tl.num_programs(0) + row) * 2, rank < RANKS)
    tl.store(tokens + row, tl.where(tl.abs(score) < float("inf"), token, -1.0).to(tl.int64))
    tl.store(positions + row, position + 1)
