"""Opens a model by name: first what is cheap to read and to refuse, and only then the weights."""

import logging
import os
from dataclasses import dataclass, field, replace
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.files import ModelFiles, find_files
from graphfence.inference.checkpoints.layout import EMBEDDING, HEAD, pieces
from graphfence.inference.checkpoints.seeded import PREFIX, SeededWeights, seeded_spec
from graphfence.inference.checkpoints.stored import StoredWeights, open_weights
from graphfence.inference.models.spec import Spec

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model without its weights. A `random:` model has no `files`.

    `tokenizer_files` are an adapter's if it brings a tokenizer, and otherwise the model's.
    """

    name: str
    spec: Spec
    files: ModelFiles | None = None
    dtype: str = "bfloat16"
    generation: dict[str, Any] = field(default_factory=dict)
    tokenizer_files: ModelFiles | None = None


@dataclass(frozen=True, slots=True)
class Weights:
    """All that a rank needs to load its shard. It can be pickled, and needs no transformers."""

    spec: Spec
    source: StoredWeights | SeededWeights


def open_checkpoint(
    model: str, *, adapter: str | os.PathLike[str] | None = None, revision: str | None = None
) -> Checkpoint:
    if adapter is not None:
        raise InputError("adapters are not supported: merge it with peft first")
    if model.startswith(PREFIX):
        return Checkpoint(model, seeded_spec(model))
    files = find_files(model, revision)
    fields = files.read_json("config.json")
    if fields is None:
        raise InputError(f"{model} has no config.json: give a Hugging Face checkpoint")
    config, spec = read_config(fields)
    generation = {"eos_token_id": fields.get("eos_token_id")}
    stated = files.read_json("generation_config.json")
    if stated is None:
        from transformers import GenerationConfig

        # transformers then looks in config.json, where older checkpoints keep these.
        stated = {name: fields.get(name) for name in GenerationConfig().to_dict()}
    generation |= {name: value for name, value in stated.items() if value is not None}
    dtype = str(config.dtype).removeprefix("torch.")
    return Checkpoint(model, spec, files, dtype, generation, files)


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
    used = {piece.name: piece.shape for piece in pieces(spec, spec.shards(1)[0])}
    for name, shape in used.items():
        stored.require(name, shape)
    unused = sorted(stored.entries.keys() - used.keys() - {HEAD})
    if unused := [name for name in unused if not name.endswith("rotary_emb.inv_freq")]:
        log.warning("config.json has no use for %d tensors, such as %s", len(unused), unused[0])
    return Weights(spec, stored)
