"""A linear layer's weight and bias, with the weight's format and how its products are summed."""

from typing import Any

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.linear.formats import Format, Packed, dequantize


class Linear(nn.Module):
    """A rank's part of a linear layer, as [outputs, inputs]. It starts uninitialized and plain.

    A plain matrix has a `weight`. A quantized one has the tensors of its `format` instead.
    """

    def __init__(self, outputs: int, inputs: int, bias: bool = False, **like: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty((outputs, inputs), **like), requires_grad=False)
        self.bias = nn.Parameter(torch.empty(outputs, **like), False) if bias else None
        self.shape = outputs, inputs
        self.format: Format | None = None
        # With --exact, how many columns are summed in floating point before the sum is rounded to
        # fixed point.
        self.chunk = 0
        # Whether its products must have the same bits in any batch and on any shard.
        self.exact = False
        # If a scale of its fp8 inputs covers columns of several ranks: this rank's first group of
        # columns, and the number of groups in the whole matrix.
        self.shared_input_groups: tuple[int, int] | None = None
        self._encoded = ""
        self._names: tuple[str, ...] = ("weight",)

    def hold(self, weight: Packed) -> None:
        """Takes these tensors in place of its own."""
        for name in self._names:
            delattr(self, name)
        self.format = format = weight.format
        self._encoded = format.encode() if format else ""
        self._names = tuple(format.tensors(1)) if format else ("weight",)
        held = [tensor for tensor in weight[1:] if tensor is not None]
        for name, tensor in zip(self._names, held, strict=True):
            setattr(self, name, nn.Parameter(tensor, requires_grad=False))

    @property
    def operands(self) -> tuple[list[Tensor], str]:
        """For a custom op, which gives them to `formats.packed`."""
        return [getattr(self, name) for name in self._names], self._encoded

    @property
    def packed(self) -> Packed:
        if self.format is None:
            return Packed(None, self.weight)
        return Packed(self.format, **{name: getattr(self, name) for name in self._names})

    def dense(self) -> Tensor:
        """The weight's values, in the activations' dtype. They do not depend on the shard."""
        return dequantize(self.packed, slice(None))


def add_limbs(summed: Tensor) -> Tensor:
    """The float32 value of a fixed-point sum of [tokens, limbs, width]. It is rounded once."""
    return summed.sum(1, dtype=torch.float64).float()
