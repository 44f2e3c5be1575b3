"""A weight with its bias."""

from typing import Any

import torch
from torch import Tensor, nn


class Matrix(nn.Module):
    """A rank's part of a linear layer, as [outputs, inputs]. It starts uninitialized."""

    def __init__(self, outputs: int, inputs: int, bias: bool = False, **like: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty((outputs, inputs), **like), requires_grad=False)
        self.bias = nn.Parameter(torch.empty(outputs, **like), False) if bias else None

    def dense(self, rows: slice = slice(None)) -> Tensor:
        """The values of some rows, in the activations' dtype."""
        return self.weight[rows]
