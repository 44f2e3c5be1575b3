"""PyTorch's collectives below the Python wrappers. Neither kind has a public name yet."""

from types import ModuleType

import torch

# The native functional collectives: the ones that Inductor schedules and CUDA graphs capture.
functional = torch.ops._c10d_functional


def symmetric_memory() -> ModuleType:
    """Buffers that peers map. The import also registers `torch.ops.symm_mem`."""
    import torch.distributed._symmetric_memory as module

    return module
