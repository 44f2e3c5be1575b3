"""The start of a step: each decode's token and position, and every token's row of the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.attention.pages import cache_row
from graphfence.inference.kernels.dependent_launch import FUSED, launch_options, release_next

# It covers the longest `first_pages`.
_BLOCK = 256


def _outputs(tokens: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(tokens), torch.empty_like(tokens), torch.empty_like(tokens)


@custom_op(_outputs, mutates=["first_pages"])
def locate(
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    last_tokens: Tensor,
    last_positions: Tensor,
    page_table: Tensor,
    first_pages: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _outputs(tokens)
    _locate[(triton.cdiv(len(tokens), _BLOCK),)](
        *(tokens, positions, slots, last_tokens, last_positions, page_table, first_pages, *outputs),
        *(len(tokens), len(first_pages), page_table.stride(0), _BLOCK),
        PDL=launch_options(tokens.device)["PDL"],
        **FUSED,
    )
    return outputs


@triton.jit(do_not_specialize=["count", "bucket_pages", "stride"])
def _locate(
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    last_tokens: tl.tensor,
    last_positions: tl.tensor,
    page_table: tl.tensor,
    first_pages: tl.tensor,
    tokens_out: tl.tensor,
    positions_out: tl.tensor,
    rows_out: tl.tensor,
    count: int,
    bucket_pages: int,
    stride: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # An ordinary launch that releases a dependent one: this kernel separates the steps.
    release_next(PDL)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    token = tl.load(tokens + index, mask=inside, other=0)
    position = tl.load(positions + index, mask=inside, other=0)
    slot = tl.load(slots + index, mask=inside, other=0)
    pages = tl.load(page_table + tl.load(slots) * stride + tl.minimum(index, stride - 1))
    token = tl.where(position < 0, tl.load(last_tokens + slot), token)
    position = tl.where(position < 0, tl.load(last_positions + slot), position)
    tl.store(first_pages + index, pages, mask=index < bucket_pages)
    tl.store(tokens_out + index, token, mask=inside)
    tl.store(positions_out + index, position, mask=inside)
    tl.store(rows_out + index, cache_row(page_table + slot * stride, position, inside), mask=inside)
