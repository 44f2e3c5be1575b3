"""Finds a checkpoint's weights, and checks them against its config."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch

from graphfence.inference.checkpoints.adapters.merged import MergedWeights, merge
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.quantized.config import Quantization
from graphfence.inference.checkpoints.quantized.entry import QuantizedEntry
from graphfence.inference.checkpoints.quantized.kv_cache import with_stored_scales
from graphfence.inference.checkpoints.quantized.layouts import quantized_entries
from graphfence.inference.checkpoints.quantized.repack import repack_scheme
from graphfence.inference.checkpoints.seeded.weights import SeededWeights
from graphfence.inference.checkpoints.stored import StoredWeights, open_weights
from graphfence.inference.checkpoints.views import plain_entries
from graphfence.inference.kernels.linear.formats import Format
from graphfence.inference.kernels.linear.lossless import room_for
from graphfence.inference.layers.parameters import ParameterSpec
from graphfence.inference.layers.shard import Shard
from graphfence.inference.models.spec import EMBEDDING, HEAD, Spec

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Weights:
    """All that a rank needs to load its shard. It can be pickled, and needs no transformers."""

    spec: Spec
    source: StoredWeights | MergedWeights | SeededWeights
    # The tensors that stay in the checkpoint's own quantized format.
    quantized: Mapping[str, QuantizedEntry] = field(default_factory=dict)
    # The format to which `--weights` converts every matrix.
    repack: str | None = None
    # Whether the matrices that are repacked to fp8 round their inputs to fp8 too.
    fp8_inputs: bool = False

    def format_of(self, parameter: ParameterSpec, dtype: torch.dtype) -> Format | None:
        """The quantized format in which a rank holds a parameter, or None if it is in `dtype`.

        A lossless matrix may turn out to need more room for outliers, or to stay in `dtype`.
        """
        # A router is small, and rounding it would change which experts run. An absorbed matrix is
        # also multiplied along its rows, which no quantized kernel does.
        plain = parameter.role in ("vector", "router", "absorbed")
        if plain or not (self.repack or self.quantized):
            return None
        columns, width = parameter.sources[0].block[1], parameter.sources[0].shape[1]
        if self.repack is not None:
            if (scheme := repack_scheme(self.repack, parameter.role)) is None:
                return None
            if self.fp8_inputs and scheme.code == "fp8":
                scheme = replace(scheme, input_group=0)
            outliers = room_for(len(columns)) if self.repack == "lossless" else 0
            return replace(scheme.format(columns, width, dtype), outliers=outliers)
        parts = list(parameter.slices())
        entries = [self.quantized[part.name] for part in parts if part.name in self.quantized]
        if len(entries) < len(parts) or len({entry.scheme for entry in entries}) > 1:
            return None
        orders = 0
        if any(entry.order for entry in entries):
            # Each tensor has its own order of columns, which is stored once for each run of rows.
            tensors = groupby(parts, key=lambda part: part.name)
            rows = [sum(len(part.block[0]) for part in same) for _, same in tensors]
            orders = sum(rows) // math.gcd(*rows)
        return entries[0].scheme.format(columns, width, dtype, orders)

    def bytes_held(self, shard: Shard, dtype: torch.dtype) -> int:
        """The size of a rank's matrices. Lossless ones are counted as if they had few outliers."""
        return sum(self._nbytes(each, dtype) for each in self.spec.matrices(shard).values())

    def bytes_per_step(self, shard: Shard, dtype: torch.dtype, batch: int = 1) -> int:
        """How many of those bytes a decode step of `batch` sequences reads."""
        matrices = self.spec.matrices(shard).values()
        return round(sum(self._nbytes(each, dtype) * each.share_read(batch) for each in matrices))

    def _nbytes(self, matrix: ParameterSpec, dtype: torch.dtype) -> int:
        (rows, columns), format = matrix.shape, self.format_of(matrix, dtype)
        return format.nbytes(rows) if format else rows * columns * dtype.itemsize


def find_weights(checkpoint: Checkpoint) -> Weights:
    """Downloads the weights if need be, and checks every tensor's name, dtype and shape."""
    stated = checkpoint.quantization or Quantization()
    if checkpoint.files is None:
        source = SeededWeights.of(checkpoint.spec)
        return Weights(
            checkpoint.spec,
            source,
            repack=stated.repack or stated.layout,
            fp8_inputs=stated.fp8_inputs,
        )
    spec = checkpoint.spec
    stored = StoredWeights(plain_entries(open_weights(checkpoint.files).entries, spec))
    spec = with_stored_scales(spec, stored.entries)
    if stated.layout is not None:
        every = _shapes(replace(spec, tied=False))
        stored = StoredWeights(quantized_entries(stored.entries, every, stated))
    if spec.tied and HEAD in stored.entries:
        if EMBEDDING not in stored.entries:
            stored = StoredWeights({**stored.entries, EMBEDDING: stored.entries[HEAD]})
        elif not stored.same_matrix(EMBEDDING, HEAD):
            log.warning("config.json ties %s to the embedding, but they differ: using both", HEAD)
            spec = replace(spec, tied=False)
    shapes = _shapes(replace(spec, tied=False))
    merged = None
    if checkpoint.adapter is not None:
        stored.require(EMBEDDING)
        merged = merge(checkpoint.adapter, stored, shapes, spec.tied)
        spec, stored = replace(spec, tied=spec.tied and merged.tied), merged.stored
    for name, shape in _shapes(spec).items():
        stored.require(name, shape)
    unused = sorted(stored.entries.keys() - shapes.keys())
    if unused := [name for name in unused if not name.endswith("rotary_emb.inv_freq")]:
        log.warning("config.json has no use for %d tensors, such as %s", len(unused), unused[0])
    quantized = _staying_quantized(spec, stored, merged) if stated.layout else {}
    return Weights(spec, merged or stored, quantized, stated.repack, stated.fp8_inputs)


def _staying_quantized(
    spec: Spec, stored: StoredWeights, merged: MergedWeights | None
) -> dict[str, QuantizedEntry]:
    found = {name: e for name, e in stored.entries.items() if isinstance(e, QuantizedEntry)}
    if adapted := [found.pop(name) for name in (merged.updates if merged else ()) if name in found]:
        log.warning(
            "the adapter changes %d quantized matrices, which are dequantized", len(adapted)
        )
    mixed = []
    for parameter in spec.parameters(spec.shards(1)[0]).values():
        names = [part.name for part in parameter.slices()]
        if len({found[name].scheme if name in found else None for name in names}) > 1:
            mixed.append(names[0])
    if mixed:
        log.warning(
            "projections that run as one matrix differ in format, and are dequantized: "
            "in %d places, such as at %s",
            len(mixed),
            mixed[0],
        )
    return found


def _shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that the model needs from a checkpoint."""
    parameters = spec.parameters(spec.shards(1)[0]).values()
    return {part.name: part.shape for each in parameters for part in each.slices()}
