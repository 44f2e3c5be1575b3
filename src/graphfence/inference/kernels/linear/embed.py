"""The embedding lookup in a shard of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.weights import Operand, load_tile, operand, tile_scales

_BLOCK = 1024


def embed(tokens: Tensor, table: Linear, first: int, scale: float) -> Tensor:
    return embedding(tokens, *table.operands, first, scale)


def _output(tokens: Tensor, tensors: list[Tensor], format: str, *_: object) -> Tensor:
    return tokens.new_empty((*tokens.shape, packed(tensors, format).shape[1]), dtype=torch.float32)


@custom_op(_output)
def embedding(
    tokens: Tensor, tensors: list[Tensor], format: str, first: int, scale: float
) -> Tensor:
    table = packed(tensors, format)
    out, (rows, width) = _output(tokens, tensors, format), table.shape
    _embed[(tokens.numel(), triton.cdiv(width, _BLOCK))](
        tokens.contiguous(),
        operand(table),
        out,
        first,
        rows,
        scale,
        width,
        _BLOCK,
        **launch_options(table.device),
    )
    return out


@triton.jit
def _embed(
    tokens: tl.tensor,
    table: Operand,
    out: tl.tensor,
    first: int,
    rows: int,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # In this order, because the kernels that follow read the batch before their own wait.
    await_inputs(PDL)
    release_next(PDL)
    row = tl.load(tokens + tl.program_id(0)).to(tl.int64) - first
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if table.CODE == "plain":
        held = inside & (row >= 0) & (row < rows)
        found = tl.load(table.data + row * WIDTH + columns, mask=held, other=0.0)
    else:
        nearest = tl.minimum(tl.maximum(row, 0), rows - 1) + tl.zeros([1], tl.int64)
        start = tl.program_id(1) * BLOCK
        factors = tile_scales(table, nearest, start, WIDTH, BLOCK)
        tile = load_tile(table, nearest, start, WIDTH, BLOCK, factors)
        found = tl.reshape(tl.where(nearest[:, None] == row, tile, 0.0), [BLOCK])
    tl.store(out + tl.program_id(0) * WIDTH + columns, found.to(tl.float32) * scale, mask=inside)
