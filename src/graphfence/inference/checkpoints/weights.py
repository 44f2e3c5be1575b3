"""Finds a checkpoint's weights, and checks them against its config."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from graphfence.distributed.plan import Shard
from graphfence.inference.checkpoints.adapters.merged import MergedWeights, merge
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.layout import EMBEDDING, HEAD, pieces
from graphfence.inference.checkpoints.quantized.config import Quantization
from graphfence.inference.checkpoints.quantized.entry import QuantizedEntry
from graphfence.inference.checkpoints.quantized.layouts import quantized_entries
from graphfence.inference.checkpoints.quantized.selection import (
    format_of,
    parameters,
    rows_of,
    share_read,
)
from graphfence.inference.checkpoints.seeded.weights import SeededWeights
from graphfence.inference.checkpoints.stored import StoredWeights, open_weights
from graphfence.inference.checkpoints.views import plain_entries
from graphfence.inference.models.spec import Spec

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Weights:
    """All that a rank needs to load its shard. It can be pickled, and needs no transformers."""

    spec: Spec
    source: StoredWeights | MergedWeights | SeededWeights
    # The tensors that stay in the checkpoint's own narrow format, or the one that all are put in.
    quantized: Mapping[str, QuantizedEntry] = field(default_factory=dict)
    repack: str | None = None

    def bytes_held(self, shard: Shard, dtype: torch.dtype) -> int:
        """Of a shard's matrices. Lossless ones are counted as if they had few outliers."""
        saved = sum(saved for _, saved in self._savings(shard, dtype))
        return self.spec.weights_held(shard) * dtype.itemsize - saved

    def bytes_per_step(self, shard: Shard, dtype: torch.dtype, batch: int = 1) -> int:
        """What a decode step reads of them."""
        savings = self._savings(shard, dtype)
        saved = sum(saved * share_read(self.spec, name, batch) for name, saved in savings)
        return self.spec.weights_per_step(shard, batch) * dtype.itemsize - round(saved)

    def _savings(self, shard: Shard, dtype: torch.dtype) -> Iterator[tuple[str, int]]:
        if self.repack or self.quantized:
            for name, parts in parameters(self.spec, shard).items():
                if format := format_of(parts, self.quantized, self.repack, dtype):
                    rows = rows_of(parts)
                    yield name, rows * format.columns * dtype.itemsize - format.nbytes(rows)


def find_weights(checkpoint: Checkpoint) -> Weights:
    """Downloads the weights if need be, and checks every tensor's name, dtype and shape."""
    stated = checkpoint.quantization or Quantization()
    if checkpoint.files is None:
        source = SeededWeights.of(checkpoint.spec)
        return Weights(checkpoint.spec, source, repack=stated.repack or stated.layout)
    spec = checkpoint.spec
    stored = StoredWeights(plain_entries(open_weights(checkpoint.files).entries, spec))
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
    quantized = _staying_narrow(spec, stored, merged) if stated.layout else {}
    return Weights(spec, merged or stored, quantized, stated.repack)


def _staying_narrow(
    spec: Spec, stored: StoredWeights, merged: MergedWeights | None
) -> dict[str, QuantizedEntry]:
    found = {name: e for name, e in stored.entries.items() if isinstance(e, QuantizedEntry)}
    if adapted := [found.pop(name) for name in (merged.updates if merged else ()) if name in found]:
        log.warning("the adapter changes %d quantized matrices, which are widened", len(adapted))
    mixed = [
        parts[0].name
        for parts in parameters(spec, spec.shards(1)[0]).values()
        if len({found[part.name].scheme if part.name in found else None for part in parts}) > 1
    ]
    if mixed:
        log.warning(
            "projections that run as one matrix differ in format, and are widened: "
            "in %d places, such as at %s",
            *(len(mixed), mixed[0]),
        )
    return found


def _shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    return {piece.name: piece.shape for piece in pieces(spec, spec.shards(1)[0])}
