"""A quantized matrix on disk, which is read a block at a time into one of our `Format`s."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.kernels.linear.formats import Format, Packed, decode, pack_codes


@dataclass(frozen=True, slots=True)
class Scheme:
    """What the tensors that share a `Linear` must have in common. See `Format`."""

    code: str
    group: int = 0
    scale_dtype: str = "float32"
    zeros: bool = False
    input_group: int | None = None

    def format(self, columns: range, width: int, dtype: torch.dtype, orders: int = 0) -> Format:
        """The format of some `columns` of `width`. With scattered groups it has every scale."""
        group = self.group if self.group < width else 0
        scaled = range(width) if orders else columns
        skew = scaled.start % group if group else 0
        groups = -(-(skew + len(scaled)) // group) if group else 1
        shape = len(columns), str(dtype).removeprefix("torch."), group, skew, groups
        return Format(
            self.code,
            *shape,
            scale_dtype=self.scale_dtype,
            zeros=self.zeros,
            orders=orders,
            input_group=self.input_group,
            input_skew=columns.start % self.input_group if self.input_group else 0,
        )


class Codes(NamedTuple):
    """A block of rows: a uint8 code for each column, and a scale and a zero for each group."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None

    def packed(self, format: Format) -> Packed:
        return Packed(format, pack_codes(self.codes, format), self.scales, self.zeros)


@dataclass(frozen=True, slots=True)
class Table:
    """A stored tensor as [outputs, columns or groups], in which one row serves `run` outputs.

    A word holds a field at each of its `shifts`, along `axis`, once `added` has been added to it.
    """

    entry: Entry
    transposed: bool = False
    run: int = 1
    shifts: tuple[int, ...] = (0,)
    axis: int = 1
    added: int = 0

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        shape = [-(-rows // self.run), columns]
        shape[self.axis] = -(-shape[self.axis] // len(self.shifts))
        return tuple(shape[::-1] if self.transposed else shape)

    def read(self, rows: range, columns: range, device: torch.device) -> Tensor:
        block = [_covering(rows, self.run), columns]
        wanted, each = block[self.axis], len(self.shifts)
        block[self.axis] = _covering(wanted, each)
        words = self._words(*block).to(device)
        if words.itemsize == 1:
            words = words.view(torch.uint8)
        if self.added:
            words = words + self.added
        if each > 1:
            mask = (1 << 8 * words.itemsize // each) - 1
            fields = [(words >> shift & mask).to(torch.uint8) for shift in self.shifts]
            words = torch.stack(fields, self.axis + 1).flatten(self.axis, self.axis + 1)
            words = words.narrow(self.axis, wanted.start % each, len(wanted))
        if self.run == 1:
            return words
        runs = torch.arange(rows.start, rows.stop, device=device) // self.run
        return words[runs - rows.start // self.run]

    def _words(self, rows: range, columns: range) -> Tensor:
        if len(self.entry.shape) < 2:
            return self.entry.read((rows,)[: len(self.entry.shape)]).view(-1, 1)
        if self.transposed:
            return self.entry.read((columns, rows)).T
        return self.entry.read((rows, columns))


def _covering(span: range, size: int) -> range:
    return range(span.start // size, -(-span.stop // size))


@dataclass(frozen=True, slots=True)
class QuantizedEntry(Entry):
    """`read` dequantizes it to float32. `order`, if there is one, has each column's group."""

    scheme: Scheme
    codes: Table
    scales: Table
    zeros: Table | None
    order: Entry | None

    def read(self, block: tuple[range, ...]) -> Tensor:
        (rows, columns), cpu = block, torch.device("cpu")
        format = self.scheme.format(columns, self.shape[1], torch.float32, self.order is not None)
        groups = None if self.order is None else self.groups_of(columns)[None].long()
        return decode(*self.read_codes(rows, columns, format, cpu), groups, format)

    def read_codes(
        self, rows: range, columns: range, format: Format, device: torch.device
    ) -> Codes:
        first = columns.start // format.group if format.group and not format.orders else 0
        groups = range(first, first + format.groups)
        return Codes(
            self.codes.read(rows, columns, device),
            self.scales.read(rows, groups, device),
            self.zeros.read(rows, groups, device) if self.zeros else None,
        )

    def groups_of(self, columns: range) -> Tensor:
        if self.order is not None:
            return self.order.read((columns,))
        group = self.scheme.group or self.shape[1]
        return torch.arange(columns.start, columns.stop, device="cpu") // group
