"""One token's experts as two mat-vec kernels, which read only the chosen ones.

The first lets the second start only after its own wait. So the routing is final by then, and the
second can get its weights under way while the first still runs.
"""

import triton
import triton.language as tl

from graphfence.inference.kernels.dependent_launch import await_inputs
from graphfence.inference.kernels.linear.activation import activate
from graphfence.inference.kernels.linear.matvec import first_tile, multiply, split_pairs
from graphfence.inference.kernels.linear.weights import Operand


@triton.jit
def lone_gate_up(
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
    product = multiply(tile, weight, rows, x, norm, eps, K, 1, 1, COLUMNS, 1)
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    gate, up = split_pairs(product)
    columns = first + tl.arange(0, ROWS // 2)[None, :]
    inner = activate(gate, up, KIND, ALPHA, LIMIT) * share
    tl.store(out + rank * N + columns, inner, mask=columns < N)


@triton.jit
def lone_project(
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
        total += multiply(tile, weight, rows, x + rank * K, None, 0.0, K, 1, 1, COLUMNS, 1)
        if bias is not None:
            total += tl.load(bias + rows).to(tl.float32)[None, :] * tl.load(shares + rank)
    tl.store(out + columns, total * scale + added, mask=columns < N)
