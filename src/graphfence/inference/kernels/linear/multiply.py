"""Chooses what computes a matrix product: the mat-vec kernels, our GEMM or cuBLAS."""

import torch
from torch import Tensor

from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.linear import gemm_tiles, weights
from graphfence.inference.kernels.linear.epilogue import Epilogue, finish
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.linear.gemm import gemm
from graphfence.inference.kernels.linear.inputs import Source, prepare_inputs
from graphfence.inference.kernels.linear.shuffled import can_shuffle

# By `gemm_tiles.kind_of`: the most tokens at which the GEMM beats cuBLAS on Hopper. Past them,
# cuBLAS multiplies fp8 as it is, and any other format from a temporary 16-bit copy.
GEMM_TOKENS = {"4 bits": 320, "8 bits": 512, "lossless": 64, "fp8": 64, "natural": SMALL_BATCH}


def uses_matvec(weight: Packed, tokens: int, exact: bool) -> bool:
    """The mat-vec kernels fuse the norm for one token, and take small batches of plain weights."""
    return not exact and tokens <= (SMALL_BATCH if weight.format is None else 1)


def multiply(
    source: Source,
    weight: Packed,
    end: Epilogue,
    *,
    groups: Tensor | None = None,
    exact: bool = False,
    chunk: int = 0,
) -> None:
    """The product of any number of tokens, dense or with the experts of `groups`: see `gemm`."""
    loader = "natural" if exact else _fastest_loader(weight)
    kind, tokens = gemm_tiles.kind_of(weight, loader, exact, chunk), len(source.x)
    if groups is not None:
        per_expert = tokens * end.out.shape[1] / len(groups)
        tile = gemm_tiles.grouped_tile(kind, per_expert, gated=end.HALVES.value == 2)
    elif exact or tokens <= GEMM_TOKENS[kind] or (loader == "fp8" and not _cublas_scales(weight)):
        tile = gemm_tiles.dense_tile(kind, weight, tokens)
    else:
        (_cublas_fp8 if loader == "fp8" else _cublas)(source, weight, end)
        return
    tile = gemm_tiles.fitted(tile, weight, loader, chunk)
    inputs = prepare_inputs(source, weight, loader, run=gemm_tiles.column_run(tile, weight))
    gemm(inputs, weight, end, tile, groups=groups, exact=exact, chunk=chunk)


def sum_dtype(weight: Packed) -> torch.dtype:
    """The dtype of sums between kernels. After fp8 inputs, a rounding to bfloat16 is nothing."""
    rounds_inputs = weight.format is not None and weight.format.input_group is not None
    return weight.dtype if rounds_inputs and weight.dtype == torch.bfloat16 else torch.float32


def _fastest_loader(weight: Packed) -> str:
    """See `Inputs`. A shard that begins inside a block of scales needs the natural one."""
    format = weight.format
    if format is not None and format.input_group is not None:
        if format.input_skew:
            return "natural"
        whole_tiles = format.span >= 128 and format.input_group in (0, 128)
        if whole_tiles and weight.dtype.itemsize == 2 and weights.converts_fp8(weight.device):
            return "fp8"
    return "shuffled" if can_shuffle(weight) else "natural"


def _cublas_scales(weight: Packed) -> bool:
    """Whether the scales can wait until after the sum, and cuBLAS takes the shape."""
    format = weight.format
    assert format is not None
    return not format.group and not format.input_group and weight.shape[0] % 16 == 0


def _cublas(source: Source, weight: Packed, end: Epilogue) -> None:
    x, matrix = prepare_inputs(source, weight, "natural").data, weights.dequantized(weight).T
    if end.HALVES.value == 2:
        finish(torch.mm(x, matrix)[None], end)
    elif end.out.dtype != torch.float32:
        # Attention's projection stays in 16 bits until it is rotated.
        if end.bias is None:
            torch.mm(x, matrix, out=end.out)
        else:
            torch.addmm(end.bias, x, matrix, out=end.out)
    else:
        if end.residual is not None:
            torch.addmm(end.residual, x, matrix, torch.float32, alpha=end.scale, out=end.out)
        else:
            torch.mm(x, matrix, torch.float32, out=end.out)
            if end.scale != 1:
                end.out.mul_(end.scale)
        if end.bias is not None:
            end.out.add_(end.bias, alpha=end.scale)


def _cublas_fp8(source: Source, weight: Packed, end: Epilogue) -> None:
    """cuBLAS is fastest with no scales, so the epilogue applies them."""
    one = source.x.new_empty((), dtype=torch.float32)
    inputs = prepare_inputs(source, weight, "fp8", one=one)
    matrix = weight.values.view(torch.float8_e4m3fn)
    sums = torch._scaled_mm(
        inputs.data[:, : matrix.shape[1]],
        matrix.T,
        scale_a=one,
        scale_b=one,
        out_dtype=sum_dtype(weight),
    )
    finish(sums[None], end, token_scales=inputs.scales, row_scales=weight.scales)
