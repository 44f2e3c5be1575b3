"""Records each layer's output, to find the first layer that diverges."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from graphfence.compat.compiling import mark_static_address
from graphfence.parity.compare import Reference

Keep = Callable[[str, Tensor], None]
Tap = Callable[[Keep], AbstractContextManager[None]]


def local(tensor: Tensor) -> Tensor:
    """This rank's values, as a plain dense tensor."""
    tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


@contextmanager
def recording(tap: Tap) -> Iterator[dict[str, Tensor]]:
    """Yields each layer's last output in eager code, in the order in which the layers finished."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, output: Tensor) -> None:
        outputs.pop(name, None)
        outputs[name] = output.clone()

    with tap(keep):
        yield outputs


@contextmanager
def probing(
    tap: Tap, reference: Reference, device: torch.device
) -> Iterator[Callable[[int], dict[str, Tensor]]]:
    """Yields a function that reads the layers' outputs of the latest call, in any mode.

    The layers copy into fixed buffers, which is all that a compiled or captured graph can do.
    """
    sizes: dict[str, int] = {}
    for observation in reference.values:
        sizes |= {name: max(sizes.get(name, 0), out.numel()) for name, out in observation.items()}
    buffers = {name: torch.zeros(n, dtype=torch.double, device=device) for name, n in sizes.items()}
    for buffer in buffers.values():
        mark_static_address(buffer)

    def keep(name: str, output: Tensor) -> None:
        if name in buffers:
            count = min(output.numel(), buffers[name].numel())
            buffers[name][:count].copy_(output.flatten()[:count])

    def read(call: int) -> dict[str, Tensor]:
        return {
            name: buffers[name][: like.numel()].view(like.shape).to(like.dtype, copy=True)
            for name, like in reference.values[call].items()
        }

    with tap(keep):
        yield read
