"""The ops of `kernels.ops` on Triton, for bfloat16 and float16. One op per file.

The kernels of a small batch are dependent launches on SM90 and later: each starts while its
predecessors still run. Before `await_inputs` a kernel stores nothing and loads only what is fixed
for the whole step: weights, the `Batch` and the cache rows of earlier steps. `locate`, the first
kernel of a step, is an ordinary launch, and `embed` lets no other start until that has ended.
At least one program of each kernel waits, so that a wait covers every kernel before it.
An expert's address is known only after a wait: see `lone_experts` for the one exception.
"""

from graphfence.inference.kernels.attention.attend import attend
from graphfence.inference.kernels.attention.locate import locate
from graphfence.inference.kernels.attention.qkv import qkv
from graphfence.inference.kernels.attention.qkv_across import qkv_normed, qkv_squares
from graphfence.inference.kernels.experts.route import route
from graphfence.inference.kernels.experts.tuned import (
    expert_linear,
    experts_gate_up,
    experts_project,
    experts_project_into,
)
from graphfence.inference.kernels.linear.embed import embed
from graphfence.inference.kernels.linear.gate_up import gate_up
from graphfence.inference.kernels.linear.project import head, project, project_into, total
from graphfence.inference.kernels.norm.rms_norm import add_norm
from graphfence.inference.kernels.sampling.adjust import adjust
from graphfence.inference.kernels.sampling.advance import advance
from graphfence.inference.kernels.sampling.best_token import best_token
from graphfence.inference.kernels.sampling.threshold import threshold

__all__ = [
    "add_norm",
    "adjust",
    "advance",
    "attend",
    "best_token",
    "embed",
    "expert_linear",
    "experts_gate_up",
    "experts_project",
    "experts_project_into",
    "gate_up",
    "head",
    "locate",
    "project",
    "project_into",
    "qkv",
    "qkv_normed",
    "qkv_squares",
    "route",
    "threshold",
    "total",
]
