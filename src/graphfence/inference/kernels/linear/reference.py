"""What the reference ops do with a `Linear`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.distributed.lookup import lookup
from graphfence.inference.kernels.linear.formats import dequantize, packed
from graphfence.inference.kernels.linear.linear import Linear

# How many weights are dequantized at a time. On a CPU they then stay in its cache.
_ON_CPU, _ON_GPU = 1 << 18, 1 << 25


def embed(tokens: Tensor, table: Linear, first: int, scale: float) -> Tensor:
    if table.format is None:
        return lookup(tokens, table.weight, first).float() * scale
    return quantized_lookup(tokens, *table.operands, first).float() * scale


def linear(x: Tensor, matrix: Linear, bias: Tensor | None) -> Tensor:
    if matrix.format is not None:
        return quantized_linear(x, *matrix.operands, bias)
    weight = matrix.weight
    outputs, columns = weight.shape
    if not x.is_cpu or x.dtype != torch.float32 or x.numel() != columns:
        return F.linear(x, weight, bias)
    # On some CPUs MKL gives a matrix-vector product one thread, and a batch of them all.
    # Its fast path needs the strides that transposing gives the vector.
    blocks = weight.view(math.gcd(outputs, 16), -1, columns)
    out = torch.bmm(blocks, x.view(1, columns).T.expand(len(blocks), -1, -1)).view(1, outputs)
    return out if bias is None else out + bias


def _rows(tokens: Tensor, tensors: list[Tensor], format: str, first: int) -> Tensor:
    table = packed(tensors, format)
    return tokens.new_empty((len(tokens), table.shape[1]), dtype=table.dtype)


@custom_op(_rows)
def quantized_lookup(tokens: Tensor, tensors: list[Tensor], format: str, first: int) -> Tensor:
    table, local = packed(tensors, format), tokens - first
    held = (local >= 0) & (local < table.shape[0])
    return torch.where(held[:, None], dequantize(table, local * held), 0)


def _product(x: Tensor, tensors: list[Tensor], *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], tensors[0].shape[0]))


@custom_op(_product)
def quantized_linear(x: Tensor, tensors: list[Tensor], format: str, bias: Tensor | None) -> Tensor:
    weight, out = packed(tensors, format), _product(x, tensors)
    step = max(16, (_ON_CPU if x.is_cpu else _ON_GPU) // weight.shape[1])
    for first in range(0, weight.shape[0], step):
        part = slice(first, min(first + step, weight.shape[0]))
        out[..., part] = F.linear(x, dequantize(weight, part), None if bias is None else bias[part])
    return out
