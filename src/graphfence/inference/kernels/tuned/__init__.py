"""The ops of `kernels.ops` on Triton, for bfloat16 and float16. One op per file.

The kernels of a small batch are dependent launches on SM90 and later: each starts while its
predecessors still run. Before `await_inputs` a kernel stores nothing and loads only what is fixed
for the whole step: weights, the `Batch` and the cache rows of earlier steps. `locate`, the first
kernel of a step, is an ordinary launch, and `embed` lets no other start until that has ended.
At least one program of each kernel waits, so that a wait covers every kernel before it.
"""

from graphfence.inference.kernels.tuned.adjust import adjust
from graphfence.inference.kernels.tuned.advance import advance
from graphfence.inference.kernels.tuned.attend import attend
from graphfence.inference.kernels.tuned.best_token import best_token
from graphfence.inference.kernels.tuned.embed import embed
from graphfence.inference.kernels.tuned.gate_up import gate_up
from graphfence.inference.kernels.tuned.locate import locate
from graphfence.inference.kernels.tuned.project import head, project, project_into, total
from graphfence.inference.kernels.tuned.qkv import qkv
from graphfence.inference.kernels.tuned.threshold import threshold

__all__ = [
    "adjust",
    "advance",
    "attend",
    "best_token",
    "embed",
    "gate_up",
    "head",
    "locate",
    "project",
    "project_into",
    "qkv",
    "threshold",
    "total",
]
