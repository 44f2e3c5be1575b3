"""What the reference ops do with a `Matrix`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.matrix import Matrix
from graphfence.parallel.lookup import lookup


def embed(tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
    return lookup(tokens, table.weight, first).float() * scale


def linear(x: Tensor, matrix: Matrix, bias: Tensor | None, rows: slice = slice(None)) -> Tensor:
    """`x` times some `rows`, whose `bias` is given."""
    weight = matrix.dense(rows)
    outputs, columns = weight.shape
    if not x.is_cpu or x.dtype != torch.float32 or x.numel() != columns:
        return F.linear(x, weight, bias)
    # On some CPUs MKL gives a matrix-vector product one thread, and a batch of them all.
    # Its fast path needs the strides that transposing gives the vector.
    blocks = weight.view(math.gcd(outputs, 16), -1, columns)
    out = torch.bmm(blocks, x.view(1, columns).T.expand(len(blocks), -1, -1)).view(1, outputs)
    return out if bias is None else out + bias
