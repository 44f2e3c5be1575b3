"""The products with experts of `--exact`: the grouped GEMM, also for a lone token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.experts import grouped
from graphfence.inference.kernels.experts.grouped import find_block
from graphfence.inference.kernels.fixed_point import UNFUSED, fixed, store_total
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.in_order import chunked_product
from graphfence.inference.kernels.linear.weights import Operand

_BLOCK = 512


def _inner(
    x: Tensor, tensors: list[Tensor], format: str, shares: Tensor, groups: Tensor, *_: object
) -> Tensor:
    return x.new_empty((*shares.shape, tensors[0].shape[0] // groups.shape[0] // 2))


@custom_op(_inner)
def ordered_gated_experts(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    shares: Tensor,
    groups: Tensor,
    bias: Tensor | None,
    kind: str,
    alpha: float,
    limit: float,
) -> Tensor:
    out, weight = _inner(x, tensors, format, shares, groups), packed(tensors, format)
    rest = bias, shares, kind, alpha, limit
    grouped.launch(
        grouped.grouped_gate_up, x[:, None], weight, groups, out, *rest, EXACT=True, **UNFUSED
    )
    return out


@custom_op(returns_nothing, mutates=["out"])
def fixed_experts(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    chunk: int,
    scale: float,
    out: Tensor,
) -> None:
    """`out` is as for `fixed_product`."""
    (tokens, chosen), width = experts.shape, out.shape[-1]
    sums, weight = (
        x.new_empty((tokens, chosen, width), dtype=torch.float64),
        packed(tensors, format),
    )
    grouped.launch(_grouped_chunks, x, weight, groups, sums, scale, chunk, **UNFUSED)
    _add_experts[(tokens, triton.cdiv(width, _BLOCK))](
        *(sums, experts, shares, bias, residual, out, scale),
        *(chosen, width, _BLOCK, out.dim() == 3),
        **UNFUSED,
        **launch_options(out.device),
    )


@triton.jit(do_not_specialize=["stride"])
def _grouped_chunks(
    x: tl.tensor,
    weight: Operand,
    groups: tl.tensor,
    stride: int,
    out: tl.tensor,
    scale: float,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    SHARING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (N + ROWS - 1) // ROWS
    WIDE: tl.constexpr = min(COLUMNS, max(32, CHUNK))
    release_next(PDL)
    await_inputs(PDL)
    expert, pairs, real = find_block(groups, stride, tl.program_id(0) // ACROSS, COUNT, PAIRS)
    if expert < COUNT:
        wanted = tl.program_id(0) % ACROSS * ROWS + tl.arange(0, ROWS)
        rows, places = expert * N + tl.minimum(wanted, N - 1), pairs.to(tl.int64)
        total = chunked_product(weight, rows, x + places * K, real, scale, K, WIDE, CHUNK)
        inside = real[:, None] & (wanted < N)[None, :]
        tl.store(out + places[:, None] * N + wanted[None, :], total, mask=inside)


@triton.jit
def _add_experts(
    sums: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    CHOSEN: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    LIMBS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < N, tl.zeros([BLOCK], tl.float64)
    await_inputs(PDL)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        total += tl.load(sums + pair * N + columns, mask=inside)
        if bias is not None:
            own = tl.load(bias + tl.load(experts + pair) * N + columns, mask=inside)
            total += fixed(own.to(tl.float32) * tl.load(shares + pair), scale)
    if residual is not None:
        total += fixed(tl.load(residual + token * N + columns, mask=inside), 1.0)
    store_total(out, token, columns, total, inside, N, LIMBS)
