"""One token's experts as two mat-vec kernels, which read only the chosen ones.

The first lets the second start only after its own wait. So the routing is final by then, and the
second can get its weights under way while the first still runs.
"""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options
from graphfence.inference.kernels.experts import tiles as expert_tiles
from graphfence.inference.kernels.linear.activation import activate
from graphfence.inference.kernels.linear.epilogue import Epilogue
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.linear.inputs import Source, for_matvec
from graphfence.inference.kernels.linear.matvec import first_tile, split_pairs, times_inputs
from graphfence.inference.kernels.linear.weights import Operand, operand


def gate_up(source: Source, weight: Packed, end: Epilogue, experts: Tensor) -> None:
    (x, norm, eps, _), (_, chosen, columns) = for_matvec(source, weight), end.out.shape
    tile = expert_tiles.batch_one(True, weight)
    _expert_gate_up[(triton.cdiv(2 * columns, tile["ROWS"]), chosen)](
        x,
        norm,
        operand(weight),
        eps,
        experts,
        shares=end.shares,
        bias=end.bias,
        out=end.out,
        KIND=end.KIND,
        ALPHA=end.ALPHA,
        LIMIT=end.LIMIT,
        N=columns,
        K=weight.shape[1],
        **tile,
        **launch_options(weight.device),
    )


def project(source: Source, weight: Packed, end: Epilogue, experts: Tensor) -> None:
    tile, width = expert_tiles.batch_one(False, weight), end.out.shape[-1]
    _expert_project[(triton.cdiv(width, tile["ROWS"]),)](
        for_matvec(source, weight).x,
        operand(weight),
        experts,
        shares=end.shares,
        bias=end.bias,
        residual=end.residual,
        out=end.out,
        scale=end.scale,
        CHOSEN=experts.shape[1],
        N=width,
        K=weight.shape[1],
        **tile,
        **launch_options(weight.device),
    )


@triton.jit
def _expert_gate_up(
    x: tl.tensor,
    norm: tl.tensor,
    weight: Operand,
    eps: float,
    experts: tl.tensor,
    shares: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first, rank = tl.program_id(0) * (ROWS // 2), tl.program_id(1)
    # A gate row, then its up row.
    slots = tl.arange(0, ROWS)
    rows = tl.minimum(first + slots // 2, N - 1) + slots % 2 * N
    await_inputs(PDL)
    rows += tl.load(experts + rank) * (2 * N)
    share = tl.load(shares + rank)
    tile = first_tile(weight, rows, K, COLUMNS, 1, 1, PDL)
    product = times_inputs(tile, weight, rows, x, norm, eps, K, 1, 1, COLUMNS, 1)
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    gate, up = split_pairs(product)
    columns = first + tl.arange(0, ROWS // 2)[None, :]
    inner = activate(gate, up, KIND, ALPHA, LIMIT) * share
    tl.store(out + rank * N + columns, inner, mask=columns < N)


@triton.jit
def _expert_project(
    x: tl.tensor,
    weight: Operand,
    experts: tl.tensor,
    shares: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    CHOSEN: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    held = ()
    for rank in tl.static_range(CHOSEN):
        # Past the first-level cache, which only a wait makes coherent.
        rows = tl.load(experts + rank, cache_modifier=".cg") * N + tl.minimum(wanted, N - 1)
        held += ((rows, first_tile(weight, rows, K, COLUMNS, 1, 1, PDL)),)  # type: ignore[assignment]
    await_inputs(PDL)
    columns, total = wanted[None, :], tl.zeros([1, ROWS], tl.float32)
    added = tl.zeros([1, ROWS], tl.float32)
    if residual is not None:
        added = tl.load(residual + columns, mask=columns < N)
    for rank in tl.static_range(CHOSEN):
        rows, tile = held[rank]  # type: ignore[var-annotated]
        total += times_inputs(tile, weight, rows, x + rank * K, None, 0.0, K, 1, 1, COLUMNS, 1)
        if bias is not None:
            total += tl.load(bias + rows).to(tl.float32)[None, :] * tl.load(shares + rank)
    tl.store(out + columns, total * scale + added, mask=columns < N)
