"""The matrix products of `--exact`: the same two kernels for a decode and for a prompt."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.fixed_point import UNFUSED, fixed, store_total
from graphfence.inference.kernels.linear import exact_tiles
from graphfence.inference.kernels.linear.activation import activate
from graphfence.inference.kernels.linear.formats import Packed, packed
from graphfence.inference.kernels.linear.in_order import (
    chunked_product,
    sliced_product,
    whole_product,
)
from graphfence.inference.kernels.linear.matvec import split_pairs
from graphfence.inference.kernels.linear.prefetch import prefetch
from graphfence.inference.kernels.linear.weights import Operand, operand


def _floats(x: Tensor, tensors: list[Tensor], *_: object) -> Tensor:
    return x.new_empty((x.shape[0], tensors[0].shape[0]), dtype=torch.float32)


@custom_op(_floats)
def ordered_product(
    x: Tensor, tensors: list[Tensor], format: str, bias: Tensor | None, scale: float
) -> Tensor:
    """With a matrix whose columns no other rank shares."""
    out = _floats(x, tensors)
    _launch(_whole, x, packed(tensors, format), 0, bias, scale, out, "", 0.0, 0.0)
    return out


def _gated(x: Tensor, tensors: list[Tensor], *_: object) -> Tensor:
    return x.new_empty((x.shape[0], tensors[0].shape[0] // 2))


@custom_op(_gated)
def ordered_gate(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    bias: Tensor | None,
    kind: str,
    alpha: float,
    limit: float,
) -> Tensor:
    out = _gated(x, tensors)
    _launch(_whole, x, packed(tensors, format), 0, bias, 1.0, out, kind, alpha, limit)
    return out


@custom_op(returns_nothing, mutates=["out"])
def fixed_product(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    bias: Tensor | None,
    residual: Tensor | None,
    chunk: int,
    scale: float,
    out: Tensor,
) -> None:
    """`out` is float64, float32 where no other rank adds to it, or [tokens, 3, width] of limbs."""
    weight = packed(tensors, format)
    _launch(_chunked, x, weight, chunk, bias, scale, residual, out, chunk, out.dim() == 3)


def _launch(kernel: Any, x: Tensor, weight: Packed, chunk: int, *arguments: object) -> None:
    tokens, (rows, columns) = len(x), weight.shape
    tile = exact_tiles.product(weight, tokens, chunk, tiles.shared_memory(weight.device))
    # Programs that start together share rows, which are then read from memory once.
    kernel[(triton.cdiv(tokens, tile["VECTORS"]), triton.cdiv(rows, tile["ROWS"]))](
        *(x.contiguous(), operand(weight), tokens, *arguments),
        N=rows,
        K=columns,
        **tile,
        **UNFUSED,
        **launch_options(weight.device),
    )


@triton.jit(do_not_specialize=["tokens"])
def _whole(
    x: tl.tensor,
    weight: Operand,
    tokens: int,
    bias: tl.tensor,
    scale: float,
    out: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    early: tl.tuple,
    PDL: tl.constexpr,
) -> None:
    # With a `KIND` of activation, a program's rows are a gate row, then its up row.
    EACH: tl.constexpr = 1 if KIND == "" else 2
    first, slots = tl.program_id(1) * (ROWS // EACH), tl.arange(0, ROWS)
    rows = tl.minimum(first + slots // EACH, N // EACH - 1) + slots % EACH * (N // EACH)
    members = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    release_next(PDL)
    prefetch(weight, rows, early, N, K, 0, EACH == 2, PDL)
    await_inputs(PDL)
    product = whole_product(weight, rows, x + members * K, members < tokens, K, COLUMNS)
    if bias is not None:
        # With one tile, Triton would make a plain addition the start of the running sum.
        product = tl.fma(product, 1.0, tl.load(bias + rows).to(tl.float32)[None, :])
    if EACH == 2:
        gate, up = split_pairs(product)
        result = activate(gate, up, KIND, ALPHA, LIMIT)
    else:
        result = product * scale
    columns = first + tl.arange(0, ROWS // EACH)[None, :]
    inside = (members < tokens)[:, None] & (columns < N // EACH)
    tl.store(out + members[:, None] * (N // EACH) + columns, result, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _chunked(
    x: tl.tensor,
    weight: Operand,
    tokens: int,
    bias: tl.tensor,
    scale: float,
    residual: tl.tensor,
    out: tl.tensor,
    CHUNK: tl.constexpr,
    LIMBS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    early: tl.tuple,
    PDL: tl.constexpr,
    SLICES: tl.constexpr = 1,
) -> None:
    wanted = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, N - 1)
    members = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    release_next(PDL)
    prefetch(weight, rows, early, N, K, 0, False, PDL)
    await_inputs(PDL)
    vectors, real = x + members * K, members < tokens
    inside = real[:, None] & (wanted < N)[None, :]
    # A small tile has the registers to ask for the residual first, and no time to wait for it last.
    if residual is not None and SLICES > 1:
        added = tl.load(residual + members[:, None] * N + wanted[None, :], inside)
    if SLICES == 1:
        total = chunked_product(weight, rows, vectors, real, scale, K, COLUMNS, CHUNK)
    else:
        total = sliced_product(weight, rows, vectors, real, scale, K, COLUMNS, CHUNK, SLICES)
    if bias is not None:
        total += fixed(tl.load(bias + rows).to(tl.float32), scale)[None, :]
    if residual is not None:
        if SLICES == 1:
            added = tl.load(residual + members[:, None] * N + wanted[None, :], inside)
        total += fixed(added, 1.0)
    store_total(out, members[:, None], wanted[None, :], total, inside, N, LIMBS)
