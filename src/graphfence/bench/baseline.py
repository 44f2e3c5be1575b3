"""The `inductor` baseline: gpt-fast's recipe applied to our reference ops."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from graphfence.inference.engine import steps
from graphfence.inference.engine.modes import Compiled, Function, Trees, pin_addresses
from graphfence.inference.engine.state import State


class CpuBaseline(Compiled):
    """Stock Inductor on static shapes, with the prefill left eager."""

    def compile(self, function: Function) -> Function:
        if function is steps.prefill:
            return function
        return torch.compile(function, options=self.options, fullgraph=True, dynamic=False)

    def adopt(self, state: State) -> None:
        pin_addresses(state)


class GpuBaseline(CpuBaseline, Trees):
    """That, with CUDA graph trees and coordinate descent tuning."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.options["coordinate_descent_tuning"] = True

    def run_prefill(self, shape: Hashable, step: Callable[[], Tensor]) -> Tensor:
        return step()
