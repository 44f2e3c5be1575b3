"""Writes new values into a rank's parameters in place, one block of a tensor's rows at a time.

Each block is read by the loader itself, so the shard ends up as a new load would make it.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.checkpoints.load import Reader, warn_not_lossless
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.layers.parameters import ParameterSpec, TensorSlice
from graphfence.inference.models.decoder import Decoder


class _Destination(NamedTuple):
    """The `part` of a tensor that fills the decoder's parameter `name`, from row `first` on."""

    name: str
    parameter: ParameterSpec
    part: TensorSlice
    first: int


class _Block:
    """The loader's source: the rows of one tensor from row `first` on."""

    first: int
    rows: Tensor | None

    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        assert self.rows is not None
        rows = slice(block[0].start - self.first, block[0].stop - self.first)
        out.copy_(self.rows[rows, *(slice(part.start, part.stop) for part in block[1:])])


class ShardWriter:
    """No tensor moves, except that a lossless matrix does if its new values need more room."""

    def __init__(self, decoder: Decoder, weights: Weights) -> None:
        self._decoder, self._is_lossless = decoder, weights.repack == "lossless"
        self._block = _Block()
        self._reader = Reader(weights, decoder, self._block)
        self._destinations: dict[str, list[_Destination]] = defaultdict(list)
        for name, parameter in decoder.spec.parameters(decoder.shard).items():
            filled = 0
            for part in parameter.slices():
                self._destinations[part.name].append(_Destination(name, parameter, part, filled))
                filled += len(part.block[0])
        self._has_moved, self._unpacked = False, 0

    def write(self, name: str, first: int, rows: Tensor) -> None:
        """Takes this rank's share of some `rows` of the tensor `name`, which begin at `first`."""
        self._block.first, self._block.rows = first, rows
        try:
            for destination in self._destinations.get(name, ()):
                held = destination.part.block[0]
                if common := range(max(held.start, first), min(held.stop, first + len(rows))):
                    self._write(destination, common)
        finally:
            self._block.rows = None

    def finish(self) -> bool:
        """All ranks call this together. It returns whether a tensor has moved on any of them."""
        if not self._is_lossless:
            return False
        decoder = self._decoder
        warn_not_lossless(decoder, self._unpacked)
        moved = decoder.group.stack(decoder.norm.new_tensor([self._has_moved]).int())
        self._has_moved, self._unpacked = False, 0
        return bool(moved.any())

    def _write(self, destination: _Destination, rows: range) -> None:
        name, parameter, part, first = destination
        source = part._replace(block=(rows, *part.block[1:]))
        piece = replace(parameter, sources=(source,), experts=1, prefix="")
        first += rows.start - part.block[0].start
        place = slice(first, first + len(rows))
        path, _, attribute = name.rpartition(".")
        owner = self._decoder.get_submodule(path)
        if (
            attribute == "weight"
            and isinstance(owner, Linear)
            and (new := self._pack(piece, owner))
        ):
            for whole, values in zip(owner.packed[1:], new[1:], strict=True):
                if whole is not None and values is not None:
                    whole[place] = values
        else:
            self._reader.plain(piece, getattr(owner, attribute)[place])

    def _pack(self, piece: ParameterSpec, linear: Linear) -> Packed | None:
        """The new rows in the matrix's format, or None if the matrix is plain from now on."""
        if (format := linear.format) is None:
            return None
        if format.code != "lossless":
            return self._reader.quantized(piece, format)
        new, old = self._reader.lossless(piece, format), linear.packed
        if new is None:
            self._has_moved, self._unpacked = True, self._unpacked + 1
            linear.hold(Packed(None, linear.dense()))
        elif new.format != format:
            assert old.outliers is not None and new.outliers is not None
            self._has_moved = True
            outliers = F.pad(old.outliers, (0, new.outliers.shape[1] - format.outliers))
            linear.hold(old._replace(format=new.format, outliers=outliers))
        return new
