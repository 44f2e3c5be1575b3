"""Fills a decoder's parameters with its rank's slices, a small block at a time."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from graphfence.inference.checkpoints.quantized.repack import columns_to_read, quantize
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.linear import lossless
from graphfence.inference.kernels.linear.formats import Format, Packed, converts_fp8
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.layers.parameters import ParameterSpec, TensorSlice
from graphfence.inference.models.decoder import Decoder

log = logging.getLogger(__name__)
# A block is about this share of the shard, within these bounds, which keeps the peak memory low.
_BLOCKS_PER_SHARD = 64
_LEAST_BLOCK_ELEMENTS, _MOST_BLOCK_ELEMENTS = 1 << 18, 1 << 23
# A quantized shard is smaller and its blocks are copied more often, so it has more of them.
_BLOCKS_PER_QUANTIZED_SHARD = 256


class Source(Protocol):
    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        """Copies a `block` of the tensor `name`, whose whole shape is `shape`, into `out`."""


def load_shard(decoder: Decoder, weights: Weights) -> None:
    """Fills every parameter, and first allocates those that the decoder has deferred."""
    reader, codes, not_lossless = Reader(weights, decoder), set(), 0
    for name, parameter in weights.spec.parameters(decoder.shard).items():
        path, _, attribute = name.rpartition(".")
        owner = decoder.get_submodule(path)
        if format := weights.format_of(parameter, decoder.dtype):
            assert isinstance(owner, Linear)
            read = reader.lossless if format.code == "lossless" else reader.quantized
            if (packed := read(parameter, format)) is not None:
                owner.hold(packed)
                codes.add(format.code)
                continue
            not_lossless += 1
        if (out := getattr(owner, attribute)).is_meta:
            out = nn.Parameter(torch.empty_like(out, device=decoder.device), requires_grad=False)
            setattr(owner, attribute, out)
        reader.plain(parameter, out)
    _share_input_scales(decoder)
    if weights.repack == "lossless":
        warn_not_lossless(decoder, not_lossless)
    if "fp8" in codes and decoder.device.type == "cuda" and not converts_fp8(decoder.device):
        log.warning("this card has no fp8: integer instructions decode the same values")


def _share_input_scales(decoder: Decoder) -> None:
    """Marks each matrix in which some scale of the fp8 inputs covers columns of two ranks."""
    spec, own = decoder.spec, decoder.spec.matrices(decoder.shard)
    linears = {name: cast(Linear, decoder.get_submodule(name)) for name in own}
    groups = {name: each.format.input_group for name, each in linears.items() if each.format}
    if not (rounding := {name: group for name, group in groups.items() if group is not None}):
        return
    for shard in spec.shards(decoder.group.size)[1:]:
        matrices = spec.matrices(shard)
        for name, group in rounding.items():
            [source, *_] = own[name].sources
            size = group or source.shape[1]
            if matrices[name].sources[0].block[1].start % size:
                first, count = source.block[1].start // size, -(-source.shape[1] // size)
                linears[name].shared_input_groups = first, count


def warn_not_lossless(decoder: Decoder, count: int) -> None:
    # The count differs by rank, and only rank 0's log is shown.
    if most := int(decoder.group.stack(torch.tensor([count], device=decoder.device)).max()):
        log.warning(
            "--weights lossless leaves %d of the matrices as they were: "
            "they have too many outliers, or values that bfloat16 does not hold",
            most,
        )


class Reader:
    """Reads parameters from the checkpoint in blocks of rows, and packs the quantized ones.

    With a `source`, it reads the values from there instead.
    """

    def __init__(self, weights: Weights, decoder: Decoder, source: Source | None = None) -> None:
        self._source = source or weights.source
        self._weights, self.device, self._dtype = weights, decoder.device, decoder.dtype
        quantized = weights.repack or weights.quantized
        blocks = _BLOCKS_PER_QUANTIZED_SHARD if quantized else _BLOCKS_PER_SHARD
        elements = weights.spec.weights_held(decoder.shard) // blocks
        self._budget = min(max(elements, _LEAST_BLOCK_ELEMENTS), _MOST_BLOCK_ELEMENTS)

    def blocks(self, parameter: ParameterSpec) -> Iterator[tuple[TensorSlice, range, slice]]:
        """Yields a slice of a tensor, some of its rows, and those rows' place in the parameter."""
        filled = 0
        for part in parameter.slices():
            # Rows are mapped whole, even if the rank keeps only some of their columns.
            step = max(1, self._budget // math.prod(part.shape[1:]))
            for start in range(0, len(part.block[0]), step):
                rows = part.block[0][start : start + step]
                yield part, rows, slice(filled, filled := filled + len(rows))

    def plain(self, parameter: ParameterSpec, out: Tensor) -> None:
        for part, rows, place in self.blocks(parameter):
            self._source.read_into(out[place], part.name, part.shape, (rows, *part.block[1:]))
        if parameter.offset:
            out.add_(parameter.offset)

    def quantized(self, parameter: ParameterSpec, format: Format) -> Packed:
        out, columns = self._empty(parameter, format), parameter.sources[0].block[1]
        for part, rows, place in self.blocks(parameter):
            if entry := self._weights.quantized.get(part.name):
                block = entry.read_codes(rows, columns, format, self.device)
            else:
                wider = columns_to_read(columns, part.shape[1], format)
                kept = slice(columns.start - wider.start, columns.stop - wider.start)
                block = quantize(self._values(part, rows, wider, torch.float32), kept, format)
            for whole, values in zip(out[1:], block.packed(format)[1:], strict=True):
                if values is not None and whole is not None:
                    whole[place] = values
            if out.orders is not None and entry is not None:
                run = len(out.values) // format.orders
                runs = slice(place.start // run, -(-place.stop // run))
                out.orders[runs, : format.columns] = entry.groups_of(columns).to(self.device)
        return out

    def lossless(self, parameter: ParameterSpec, format: Format) -> Packed | None:
        """Returns None if the lossless format cannot hold this matrix's values."""
        if format.columns > lossless.MOST_COLUMNS:
            return None
        out = self._empty(parameter, format)
        assert out.scales is not None and out.outliers is not None
        outliers = out.outliers
        for part, rows, place in self.blocks(parameter):
            values = self._values(part, rows, part.block[1], self._dtype)
            halves = values.bfloat16()
            if halves is not values and not torch.equal(halves.to(values.dtype), values):
                return None
            if (block := lossless.pack(halves, format.padded, outliers.shape[1])) is None:
                return None
            out.values[place], out.scales[place], found = block
            if more := found.shape[1] - outliers.shape[1]:
                outliers = nn.functional.pad(outliers, (0, more))
            outliers[place] = found
        return out._replace(format=replace(format, outliers=outliers.shape[1]), outliers=outliers)

    def _empty(self, parameter: ParameterSpec, format: Format) -> Packed:
        tensors = {
            # They start as zeros because the padding of `orders` is never written.
            name: torch.zeros(shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in format.tensors(parameter.shape[0]).items()
        }
        return Packed(format, **tensors)

    def _values(self, part: TensorSlice, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        out = torch.empty((len(rows), len(columns)), dtype=dtype, device=self.device)
        self._source.read_into(out, part.name, part.shape, (rows, columns))
        return out
