"""Finds a checkpoint's weights, and checks them against its config."""

import logging
from dataclasses import dataclass, replace

from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.layout import EMBEDDING, HEAD, pieces
from graphfence.inference.checkpoints.merged import MergedWeights, merge
from graphfence.inference.checkpoints.seeded import SeededWeights
from graphfence.inference.checkpoints.stored import StoredWeights, open_weights
from graphfence.inference.models.spec import Spec

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Weights:
    """All that a rank needs to load its shard. It can be pickled, and needs no transformers."""

    spec: Spec
    source: StoredWeights | MergedWeights | SeededWeights


def find_weights(checkpoint: Checkpoint) -> Weights:
    """Downloads the weights if need be, and checks every tensor's name, dtype and shape."""
    if checkpoint.files is None:
        return Weights(checkpoint.spec, SeededWeights())
    spec, stored = checkpoint.spec, open_weights(checkpoint.files)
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
    return Weights(spec, merged or stored)


def _shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    return {piece.name: piece.shape for piece in pieces(spec, spec.shards(1)[0])}
