"""The ops of `kernels.ops` on Triton, for bfloat16 and float16. `Linear.exact` makes them exact.

The kernels of a small batch are dependent launches on SM90 and later: each starts while its
predecessors still run. Before `await_inputs` a kernel stores nothing and loads only what is fixed
for the whole step: weights, the `Batch` and the cache rows of earlier steps. `locate`, the first
kernel of a step, is an ordinary launch, and `embed` lets no other start until that has ended.
At least one program of each kernel waits, so that a wait covers every kernel before it.
An expert's address is known only after a wait: see `experts.batch_one` for the one exception.
A delta net stores its state before its wait, as no earlier kernel of the step touches that state.
"""

import torch
from torch import Tensor

from graphfence.inference.kernels.attention.attend import attend
from graphfence.inference.kernels.attention.locate import locate
from graphfence.inference.kernels.attention.qkv import qkv, queries
from graphfence.inference.kernels.attention.qkv_across import qkv_normed, qkv_squares
from graphfence.inference.kernels.experts.route import route
from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.experts.tuned import (
    expert_linear,
    experts_gate_up,
    summed_experts,
)
from graphfence.inference.kernels.latent.tuned import attend_latents
from graphfence.inference.kernels.linear.embed import embed
from graphfence.inference.kernels.linear.gate import gate
from graphfence.inference.kernels.linear.gate_up import gate_up
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.project import head, linear_product, product
from graphfence.inference.kernels.linear.soft_cap import soft_cap
from graphfence.inference.kernels.norm.rms_norm import add_norm
from graphfence.inference.kernels.recurrent.tuned import delta_net, delta_rule
from graphfence.inference.kernels.sampling.adjust import adjust
from graphfence.inference.kernels.sampling.advance import advance
from graphfence.inference.kernels.sampling.best_token import best_token
from graphfence.inference.kernels.sampling.threshold import threshold

__all__ = [
    "add_norm",
    "adjust",
    "advance",
    "attend",
    "attend_latents",
    "best_token",
    "delta_net",
    "delta_rule",
    "embed",
    "expert_linear",
    "experts_gate_up",
    "gate",
    "gate_up",
    "head",
    "locate",
    "product",
    "project",
    "qkv",
    "qkv_normed",
    "qkv_squares",
    "queries",
    "route",
    "soft_cap",
    "threshold",
]


def project(
    x: Tensor,
    matrix: Linear,
    residual: Tensor | None,
    scale: float,
    *,
    routing: Routing | None = None,
    peaks: Tensor | None = None,
    partial: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    limbs = out is not None and matrix.chunk > 0
    if out is None:
        tokens, width = x.shape[0], matrix.shape[0] // (routing.count if routing else 1)
        if partial and matrix.chunk:
            out = x.new_empty((tokens, 1, width), dtype=torch.float64)
        else:
            out = x.new_empty((tokens, width), dtype=torch.float32)
    terms = {
        "peaks": peaks,
        "bias": None if residual is None else matrix.bias,
        "residual": residual,
        "scale": scale,
        "chunk": matrix.chunk,
        "limbs": limbs,
    }
    if routing is None:
        linear_product(out, x, *matrix.operands, exact=matrix.chunk > 0, **terms)
    else:
        summed_experts(
            out, x, *matrix.operands, routing.experts, routing.weights, routing.groups, **terms
        )
    return out
