"""The embedding lookup in a shard of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.matrix import Matrix
from graphfence.inference.kernels.tuned.dependent import await_inputs, launch_options, release_next

_BLOCK = 1024


def embed(tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
    return embedding(tokens, table.weight, first, scale)


def _output(tokens: Tensor, table: Tensor, *_: object) -> Tensor:
    return table.new_empty((*tokens.shape, table.shape[1]), dtype=torch.float32)


@custom_op(_output)
def embedding(tokens: Tensor, table: Tensor, first: int, scale: float) -> Tensor:
    out, (rows, width) = _output(tokens, table), table.shape
    _embed[(tokens.numel(), triton.cdiv(width, _BLOCK))](
        tokens.contiguous(),
        table,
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
    table: tl.tensor,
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
    found = tl.load(
        table + row * WIDTH + columns, mask=inside & (row >= 0) & (row < rows), other=0.0
    )
    tl.store(out + tl.program_id(0) * WIDTH + columns, found.to(tl.float32) * scale, mask=inside)
