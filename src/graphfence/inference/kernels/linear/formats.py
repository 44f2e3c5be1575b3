"""How a quantized matrix lies in memory. Every checkpoint is converted to one of these formats.

A weight is `(code - zero) * scale` in float32, rounded once to the activations' dtype.

| Code | A row of `values` |
|---|---|
| `int8`, `fp8` | A byte a column: unsigned, or e4m3 |
| `int4`, `fp4` | Two columns a byte, low half first: unsigned, or e2m1 |
| `lossless` | See `lossless.py` |
"""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.linear import lossless

BITS = {"fp8": 8, "int8": 8, "int4": 4, "fp4": 4, "lossless": 12}
# Rows are padded to so many columns, which aligns them for 16-byte loads.
ALIGNMENT = 32
# The largest e4m3 value, and the least scale of fp8 activations, which a row of zeros gets.
FP8_MAX, MIN_INPUT_SCALE = 448.0, 2.0**-100


@dataclass(frozen=True, slots=True)
class Format:
    """Column `c` has a row's scale `(c + skew) // group`: a shard may begin inside a group.

    A `group` of 0 is the whole row. With `orders`, the columns' groups are scattered, and a table
    has them: a row for each of so many equal runs of the matrix's rows.
    """

    code: str
    columns: int
    dtype: str
    group: int = 0
    skew: int = 0
    groups: int = 1
    # uint8 stands for e8m0: 2 ** (scale - 127).
    scale_dtype: str = "float32"
    # Without them, an integer code's zero is the middle of its range.
    zeros: bool = False
    orders: int = 0
    # The room for outliers in a lossless row.
    outliers: int = 0
    # If the matrix's inputs are quantized to fp8: the columns that share a scale, or 0 for all.
    input_group: int | None = None
    # The shard begins this many columns into such a group.
    input_skew: int = 0

    @property
    def padded(self) -> int:
        return -(-self.columns // ALIGNMENT) * ALIGNMENT

    @property
    def middle(self) -> int:
        return 1 << BITS[self.code] - 1 if self.code.startswith("int") else 0

    @property
    def span(self) -> int:
        """So many aligned columns, a power of two, always have one scale."""
        return 1 if self.orders else math.gcd(self.group, self.skew, 1 << 16)

    def tensors(self, rows: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """The shape and dtype of each tensor that this format has."""
        every = {
            "values": ((rows, self.padded * BITS[self.code] // 8), torch.uint8),
            "scales": ((rows, self.groups), getattr(torch, self.scale_dtype)),
            "zeros": ((rows, self.groups * self.zeros), torch.uint8),
            "orders": ((self.orders, self.padded), torch.int32),
            "outliers": ((rows, self.outliers), torch.int32),
        }
        return {name: kind for name, kind in every.items() if all(kind[0])}

    def nbytes(self, rows: int) -> int:
        return sum(a * b * dtype.itemsize for (a, b), dtype in self.tensors(rows).values())

    def encode(self) -> str:
        return json.dumps(astuple(self))


class Packed(NamedTuple):
    """A matrix without its bias. With no `format`, `values` are the weights themselves."""

    format: Format | None
    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    orders: Tensor | None = None
    outliers: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.format.columns if self.format else self.values.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """The activations'."""
        return getattr(torch, self.format.dtype) if self.format else self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device


def packed(tensors: Sequence[Tensor], format: str) -> Packed:
    """Puts together again what `Linear.operands` gave to a custom op."""
    if not format:
        return Packed(None, tensors[0])
    decoded, names = _decode(format)
    return Packed(decoded, **dict(zip(names, tensors, strict=True)))


@functools.cache
def _decode(text: str) -> tuple[Format, list[str]]:
    format = Format(*json.loads(text))
    return format, list(format.tensors(1))


@functools.cache
def converts_fp8(device: torch.device) -> bool:
    """Other cards decode e4m3 by masks, to the same values."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def pack_codes(codes: Tensor, format: Format) -> Tensor:
    """Rows of `values`, from uint8 codes of 4 or 8 bits."""
    codes = F.pad(codes, (0, format.padded - format.columns))
    return codes if BITS[format.code] == 8 else codes[:, 0::2] | codes[:, 1::2] << 4


def dequantize(weight: Packed, rows: slice | Tensor) -> Tensor:
    format = weight.format
    if format is None:
        return weight.values[rows]
    assert weight.scales is not None
    values, scales = weight.values[rows], weight.scales[rows]
    if weight.outliers is not None:
        restored = lossless.unpack(values, scales, weight.outliers[rows])
        return restored[:, : format.columns].to(weight.dtype).contiguous()
    groups = None
    if weight.orders is not None:
        runs = torch.arange(len(weight.values), device=values.device)[rows]
        runs = runs // (len(weight.values) // format.orders)
        groups = weight.orders[runs, : format.columns].long()
    zeros = None if weight.zeros is None else weight.zeros[rows]
    if BITS[format.code] == 4:
        values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)
    return decode(values[:, : format.columns], scales, zeros, groups, format).to(weight.dtype)


def decode(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, format: Format
) -> Tensor:
    """float32, from a uint8 code for each column. `groups` is for scattered ones."""

    def spread(by_group: Tensor) -> Tensor:
        if groups is not None:
            return by_group.gather(1, groups.expand(len(by_group), -1))
        if not format.group:
            return by_group
        whole = by_group[:, :, None].expand(-1, -1, format.group).flatten(1)
        return whole[:, format.skew : format.skew + format.columns]

    if format.code == "fp8":
        # By way of float16, which has the same fields: a CPU converts e4m3 one value at a time.
        wide = codes.view(torch.int8).to(torch.int16) << 7 & ~0x4000
        numbers = wide.view(torch.float16).float() * 256
    elif format.code == "fp4":
        wide = codes.to(torch.int16)
        numbers = ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16).float() * 2**14
    else:
        numbers = codes.float() - (format.middle if zeros is None else spread(zeros.float()))
    if scales.dtype == torch.uint8:
        scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return numbers * spread(scales.float())
