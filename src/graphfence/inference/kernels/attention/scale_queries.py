"""Scales each token's queries by a factor that depends on its position."""

import torch
from torch import Tensor

from graphfence.compat.custom_op import custom_op


# This is a custom op so that a compiler rounds the queries where eager mode does, as `--exact`
# needs. Its kernels are ordinary launches, which wait for all dependent launches before them.
@custom_op(lambda queries, *_: queries.new_empty(queries.shape))
def scale_queries(queries: Tensor, factors: Tensor, positions: Tensor) -> Tensor:
    """`queries` is [tokens, heads, head width], and `factors` has a float32 for each position."""
    factor = factors.index_select(0, positions)[:, None, None]
    return torch.mul(queries, factor, out=queries.new_empty(queries.shape))
