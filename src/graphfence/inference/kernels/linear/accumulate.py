"""The GEMM's main loops: a tile of weights times a tile of activations, summed over the columns.

Tensor cores add 16 columns at a time to a running sum. With the natural loader every tile goes
through the columns from left to right, so every tile makes the same additions, and the bits depend
on neither the batch nor the shard. `--exact` relies on that.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from graphfence.inference.kernels.fixed_point import fixed
from graphfence.inference.kernels.linear.codes import as_scales
from graphfence.inference.kernels.linear.inputs import Inputs
from graphfence.inference.kernels.linear.shuffled import (
    outlier_products,
    row_factors,
    shuffled_tile,
)
from graphfence.inference.kernels.linear.weights import (
    Operand,
    load_tile,
    scale_places,
    tile_scales,
)


@triton.jit
def float_product(
    weight: Operand,
    rows: tl.tensor,
    x: Inputs,
    tokens: tl.tensor,
    real: tl.tensor,
    first: int,
    last: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, tokens], over the columns from `first` to `last`.

    Tokens that are not `real` are not read: all programs would ask for the same lines at once.
    """
    product = tl.zeros([rows.shape[0], tokens.shape[0]], tl.float32)
    vectors = x.data + tokens * x.STRIDE
    # By default Triton pipelines only the loads that feed a `dot`, and fp8's scales come after it.
    for start in tl.range(first, last, COLUMNS, num_stages=STAGES if x.LOADER == "fp8" else None):
        if x.LOADER == "natural":
            product = _natural_step(weight, rows, vectors, real, start, K, product, K, COLUMNS)
        else:
            places = vectors[None, :] + start + tl.arange(0, COLUMNS)[:, None]
            inputs = tl.load(places, mask=real[None, :], other=0.0)
            if x.LOADER == "shuffled":
                tile = shuffled_tile(weight, rows, start, K, COLUMNS, x.RUN)
                product = _completed(tl.dot(tile, inputs, product))
            else:
                product = _fp8_step(weight, rows, x, tokens, inputs, start, product, K, COLUMNS)
    if x.LOADER == "shuffled" and not weight.GROUP:
        product *= row_factors(weight, rows)[:, None]
        if weight.CODE == "lossless":  # noqa: SIM102 (the compiler decides the outer test)
            if first == 0:
                product += outlier_products(weight, rows, vectors, x.RUN)
    if x.LOADER == "fp8":
        if not weight.GROUP:
            product *= as_scales(tl.load(weight.scales + rows))[:, None]
        if x.GROUPS == 1:
            product *= tl.load(x.scales + tokens)[None, :]
    return product


@triton.jit
def _fp8_step(
    weight: Operand,
    rows: tl.tensor,
    x: Inputs,
    tokens: tl.tensor,
    inputs: tl.tensor,
    start: int,
    product: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Hopper sums fp8 products in about 14 bits, so every 128 columns are added in float32."""
    BYTES: tl.constexpr = 4 * weight.STRIDE
    columns = start + tl.arange(0, COLUMNS)[None, :]
    starts = weight.data.to(tl.pointer_type(tl.float8e4nv)) + rows.to(tl.int64)[:, None] * BYTES
    tile = tl.load(starts + columns, columns < BYTES, other=0.0, eviction_policy="evict_first")
    if weight.GROUP or x.GROUPS > 1:
        factors = tl.full([1, 1], 1.0, tl.float32)
        if weight.GROUP:
            places = scale_places(weight, rows, start, K, COLUMNS, COLUMNS)
            factors *= as_scales(tl.load(weight.scales + places))
        if x.GROUPS > 1:
            factors *= tl.load(x.scales + start // COLUMNS * x.tokens + tokens)[None, :]
        product += tl.dot(tile, inputs) * factors
    else:
        product = tl.dot(tile, inputs, product, max_num_imprecise_acc=128)
    return product


@triton.jit
def _natural_step(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    start: int,
    stop: int,
    product: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr = None,
) -> tl.tensor:
    """Adds the products of a tile of columns, as far as those are before `stop`."""
    ALIGNED: tl.constexpr = COLUMNS if CHUNK is None else min(CHUNK & -CHUNK, COLUMNS)
    factors = tile_scales(weight, rows, start, K, COLUMNS, ALIGNED)
    tile = load_tile(weight, rows, start, K, COLUMNS, factors)
    if weight.CODE != "plain":
        # Where Triton sees that a small tile was unpacked from bytes, it deals 32 columns to two
        # instructions in turns. It does not look past a reduction, even one of a single element.
        tile = tl.sum(tile[:, :, None], 2)
    columns = start + tl.arange(0, COLUMNS)
    places = vectors[None, :] + columns[:, None]
    if K % COLUMNS == 0 and ALIGNED == COLUMNS:
        inputs = tl.load(places, mask=real[None, :], other=0.0)
    else:
        inputs = tl.load(places, mask=real[None, :] & (columns < stop)[:, None], other=0.0)
    if ALIGNED != COLUMNS:
        tile = tl.where((columns < stop)[None, :], tile, 0.0)
    product = tl.dot(tile, inputs, product, input_precision="ieee")
    return product if weight.CODE == "plain" else _completed(product)


@triton.jit
def _completed(product: tl.tensor) -> tl.tensor:
    """Makes Triton wait for a `dot` whose weights were dequantized into registers.

    Otherwise the next tile may overwrite registers that Hopper's tensor cores are still reading,
    which gives wrong sums on a busy card. Triton waits wherever a result is used, and this use
    costs no instruction. It can go once every supported Triton has the fix for its issue 9433.
    """
    if is_cuda():
        product = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=f,f", [product], tl.float32, True, 1
        )
    return product


@triton.jit
def fixed_point_product(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    scale: float,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Fixed-point [rows, tokens]: the sum of one term for each `CHUNK` columns."""
    STEPS: tl.constexpr = (CHUNK + COLUMNS - 1) // COLUMNS
    product = tl.zeros([rows.shape[0], vectors.shape[0]], tl.float32)
    total = tl.zeros(product.shape, tl.float64)
    # One loop, because Triton pipelines the loads of only the innermost.
    for step in range((K + CHUNK - 1) // CHUNK * STEPS):
        first = step // STEPS * CHUNK
        start = step * COLUMNS if CHUNK % COLUMNS == 0 else first + step % STEPS * COLUMNS
        stop = K if CHUNK % COLUMNS == 0 else tl.minimum(first + CHUNK, K)
        product = _natural_step(
            weight, rows, vectors, real, start, stop, product, K, COLUMNS, CHUNK
        )
        if STEPS == 1 or step % STEPS == STEPS - 1:
            total += fixed(product, scale)
            product = tl.zeros(product.shape, tl.float32)
    return total


@triton.jit
def sliced_product(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    scale: float,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """`fixed_point_product` for an output of one warp's tile: `SLICES` warps take a chunk each.

    The weights are plain, and `COLUMNS` divides `CHUNK`.
    """
    STEPS: tl.constexpr = CHUNK // COLUMNS
    starts = weight.data + rows.to(tl.int64)[None, :, None] * K
    offsets = tl.arange(0, SLICES)[:, None] * CHUNK + tl.arange(0, COLUMNS)[None, :]
    product = tl.zeros([SLICES, rows.shape[0], vectors.shape[0]], tl.float32)
    total = tl.zeros(product.shape, tl.float64)
    for step in range(tl.cdiv(K, SLICES * CHUNK) * STEPS):
        columns = step // STEPS * (SLICES * CHUNK) + step % STEPS * COLUMNS + offsets
        inside = (columns < K) | (K % (SLICES * CHUNK) == 0)
        tile = tl.load(starts + columns[:, None, :], mask=inside[:, None, :], other=0.0)
        places = vectors[None, None, :] + columns[:, :, None]
        x = tl.load(places, mask=real[None, None, :] & inside[:, :, None], other=0.0)
        product = tl.dot(tile, x, product)
        if STEPS == 1 or step % STEPS == STEPS - 1:
            total += fixed(product, scale)
            product = tl.zeros(product.shape, tl.float32)
    return tl.sum(total, 0)
