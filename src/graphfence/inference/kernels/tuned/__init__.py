"""The ops of `kernels.reference` on Triton, for bfloat16 and float16. One op per file.

The kernels of a decode step are dependent launches on SM90 and later: each starts while its
predecessors still run. Before `await_inputs` a kernel stores nothing and loads only what is fixed
for the whole step: weights, positions and the cache rows of earlier tokens. `embed`, the first
kernel of a step, is an ordinary launch, so earlier steps have ended before any other starts.
"""

from graphfence.inference.kernels.tuned.advance import advance
from graphfence.inference.kernels.tuned.attend import attend
from graphfence.inference.kernels.tuned.best_token import best_token
from graphfence.inference.kernels.tuned.embed import embed
from graphfence.inference.kernels.tuned.gate_up import gate_up
from graphfence.inference.kernels.tuned.project import head, project, project_into
from graphfence.inference.kernels.tuned.qkv import qkv
from graphfence.inference.kernels.tuned.threshold import threshold

READS_ONLY_LIVE_ROWS = True

__all__ = [
    "advance",
    "attend",
    "best_token",
    "embed",
    "gate_up",
    "head",
    "project",
    "project_into",
    "qkv",
    "threshold",
]
