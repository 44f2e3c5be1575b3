"""Fills a decoder's parameters with its rank's slices, a small block at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from graphfence.inference.checkpoints.layout import Piece
from graphfence.inference.checkpoints.quantized.repack import columns_to_read, quantize
from graphfence.inference.checkpoints.quantized.selection import format_of, parameters, rows_of
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.linear import lossless
from graphfence.inference.kernels.linear.formats import Format, Packed, converts_fp8
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.models.decoder import Decoder

log = logging.getLogger(__name__)
_BLOCKS_PER_SHARD = 64
_BLOCK_ELEMENTS = (1 << 18, 1 << 23)
# A narrow shard is smaller, and its blocks pass through more copies.
_NARROW_SHARE = 4


def load_shard(decoder: Decoder, weights: Weights) -> None:
    """Allocates what the decoder has deferred, so a narrow matrix never exists in 16 bits."""
    # A block of rows maps those rows whole, also where the rank keeps only some columns.
    budget = weights.spec.weights_held(decoder.shard) // _BLOCKS_PER_SHARD
    budget //= _NARROW_SHARE if weights.repack or weights.quantized else 1
    reader = _Reader(weights, decoder, min(max(budget, _BLOCK_ELEMENTS[0]), _BLOCK_ELEMENTS[1]))
    codes, stayed = set(), 0
    for parameter, parts in parameters(weights.spec, decoder.shard).items():
        path, _, name = parameter.rpartition(".")
        owner = decoder.get_submodule(path)
        if format := format_of(parts, weights.quantized, weights.repack, decoder.dtype):
            assert isinstance(owner, Linear)
            read = reader.lossless if format.code == "lossless" else reader.narrow
            if (packed := read(parts, format)) is not None:
                owner.hold(packed)
                codes.add(format.code)
                continue
            stayed += 1
        if (out := getattr(owner, name)).is_meta:
            out = nn.Parameter(torch.empty(out.shape, dtype=out.dtype, device=reader.device), False)
            setattr(owner, name, out)
        for piece, rows, place in reader.blocks(parts):
            weights.source.read_into(out[place], piece.name, piece.shape, (rows, *piece.block[1:]))
            if piece.offset:
                out[place].add_(piece.offset)
    if weights.repack == "lossless":
        _note_stayed(decoder, stayed)
    if "fp8" in codes and reader.device.type == "cuda" and not converts_fp8(reader.device):
        log.warning("this card has no fp8: integer instructions decode the same values")


def _note_stayed(decoder: Decoder, stayed: int) -> None:
    # Each rank judges its own part, and only the first is heard.
    if most := int(decoder.group.stack(torch.tensor([stayed], device=decoder.device)).max()):
        log.warning(
            "--weights lossless leaves %d of the matrices as they were: "
            "they have too many outliers, or values that bfloat16 does not hold",
            most,
        )


class _Reader:
    def __init__(self, weights: Weights, decoder: Decoder, budget: int) -> None:
        self._weights, self._budget = weights, budget
        self.device, self._dtype = decoder.device, decoder.dtype

    def blocks(self, parts: Sequence[Piece]) -> Iterator[tuple[Piece, range, slice]]:
        """Some rows of a piece, and their place in the parameter."""
        filled = 0
        for piece in parts:
            step = max(1, self._budget // math.prod(piece.shape[1:]))
            for start in range(0, len(piece.block[0]), step):
                rows = piece.block[0][start : start + step]
                yield piece, rows, slice(filled, filled := filled + len(rows))

    def narrow(self, parts: Sequence[Piece], format: Format) -> Packed:
        out, columns = self._empty(parts, format), parts[0].block[1]
        for piece, rows, place in self.blocks(parts):
            if entry := self._weights.quantized.get(piece.name):
                block = entry.read_codes(rows, columns, format, self.device)
            else:
                wider = columns_to_read(columns, piece.shape[1], format)
                kept = slice(columns.start - wider.start, columns.stop - wider.start)
                block = quantize(self._values(piece, rows, wider, torch.float32), kept, format)
            for whole, part in zip(out[1:], block.packed(format)[1:], strict=True):
                if part is not None and whole is not None:
                    whole[place] = part
            if out.orders is not None and entry is not None:
                run = len(out.values) // format.orders
                runs = slice(place.start // run, -(-place.stop // run))
                out.orders[runs, : format.columns] = entry.groups_of(columns).to(self.device)
        return out

    def lossless(self, parts: Sequence[Piece], format: Format) -> Packed | None:
        """None if it cannot hold these values."""
        if format.columns > lossless.MOST_COLUMNS:
            return None
        out = self._empty(parts, format)
        assert out.scales is not None and out.outliers is not None
        outliers = out.outliers
        for piece, rows, place in self.blocks(parts):
            values = self._values(piece, rows, piece.block[1], self._dtype)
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

    def _empty(self, parts: Sequence[Piece], format: Format) -> Packed:
        tensors = {
            # The padding of `orders` is never written.
            name: torch.zeros(shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in format.tensors(rows_of(parts)).items()
        }
        return Packed(format, **tensors)

    def _values(self, piece: Piece, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        out = torch.empty((len(rows), len(columns)), dtype=dtype, device=self.device)
        self._weights.source.read_into(out, piece.name, piece.shape, (rows, columns))
        return out
