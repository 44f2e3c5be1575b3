"""The start of a step: each decode's token and position, and every token's row of the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.tuned.pages import cache_row

_BLOCK = 128


def _outputs(tokens: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(tokens), torch.empty_like(tokens), torch.empty_like(tokens)


@custom_op(_outputs)
def locate(
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    last_tokens: Tensor,
    last_positions: Tensor,
    page_table: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _outputs(tokens)
    _locate[(triton.cdiv(len(tokens), _BLOCK),)](
        *(tokens, positions, slots, last_tokens, last_positions, page_table, *outputs),
        *(len(tokens), page_table.stride(0), _BLOCK),
    )
    return outputs


@triton.jit(do_not_specialize=["count", "stride"])
def _locate(
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    last_tokens: tl.tensor,
    last_positions: tl.tensor,
    page_table: tl.tensor,
    tokens_out: tl.tensor,
    positions_out: tl.tensor,
    rows_out: tl.tensor,
    count: int,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    token = tl.load(tokens + index, mask=inside, other=0)
    position = tl.load(positions + index, mask=inside, other=0)
    slot = tl.load(slots + index, mask=inside, other=0)
    token = tl.where(position < 0, tl.load(last_tokens + slot), token)
    position = tl.where(position < 0, tl.load(last_positions + slot), position)
    tl.store(tokens_out + index, token, mask=inside)
    tl.store(positions_out + index, position, mask=inside)
    tl.store(rows_out + index, cache_row(page_table + slot * stride, position, inside), mask=inside)
