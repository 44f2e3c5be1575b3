"""Opens a model by name. It reads and checks the small files, before any weights are fetched."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.adapters.adapter import ADAPTER_WEIGHTS, Adapter, open_adapter
from graphfence.inference.checkpoints.adapters.merged import adapted_vocabulary
from graphfence.inference.checkpoints.adapters.renamed import for_model
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    VOCABULARY_FILES,
    ModelFiles,
    find_files,
)
from graphfence.inference.checkpoints.pretrained import Origin
from graphfence.inference.checkpoints.quantized.config import (
    Quantization,
    read_quantization,
    with_activations,
)
from graphfence.inference.checkpoints.quantized.kv_cache import with_cache_dtype
from graphfence.inference.checkpoints.seeded.configs import PREFIX, seeded_config
from graphfence.inference.checkpoints.seeded.weights import seeded_spec
from graphfence.inference.checkpoints.stored import has_weights
from graphfence.inference.models.spec import Spec


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model without its weights. A `random:` model has no `files` and no `origin`.

    `tokenizer_files` are an adapter's if it brings a tokenizer, and otherwise the model's.
    """

    name: str
    spec: Spec
    files: ModelFiles | None = None
    dtype: str = "bfloat16"
    generation: dict[str, Any] = field(default_factory=dict)
    tokenizer_files: ModelFiles | None = None
    adapter: Adapter | None = None
    origin: Origin | None = None
    quantization: Quantization | None = None

    def paths(self) -> list[Path]:
        """The files of the model and of its adapter."""
        folders = (self.files, self.adapter.files if self.adapter else None)
        return [path for files in folders if files is not None for path in files.paths()]


def open_checkpoint(
    model: str,
    *,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    weights: str | None = None,
    activations: str = "auto",
    kv_cache_dtype: str = "auto",
    max_model_len: int | None = None,
) -> Checkpoint:
    """Opens a model as its files describe it, and then applies the user's choices."""
    stated = _as_stated(model, adapter, revision, weights)
    spec = with_cache_dtype(stated.spec, kv_cache_dtype)
    if max_model_len is not None:
        if type(max_model_len) is not int or not 2 <= max_model_len <= spec.context:
            raise InputError(
                f"max_model_len is {one_line(repr(max_model_len))}, but must be a whole number "
                f"from 2 to this model's context of {spec.context}"
            )
        spec = replace(spec, context=max_model_len)
    quantization = with_activations(stated.quantization, activations)
    return replace(stated, spec=spec, quantization=quantization)


def _as_stated(
    model: str, adapter: str | os.PathLike[str] | None, revision: str | None, weights: str | None
) -> Checkpoint:
    if not isinstance(adapter, str | os.PathLike | None) or not isinstance(revision, str | None):
        raise InputError("adapter is a path or a hub id, and revision is text")
    if model.startswith(PREFIX):
        if adapter is not None or revision is not None:
            raise InputError(f"a {PREFIX} model takes no adapter and has no revision")
        quantization = read_quantization(seeded_config(model), weights)
        return Checkpoint(model, seeded_spec(model), quantization=quantization)
    named = find_files(model, revision)
    lora = _open_lora(named, None if adapter is None else os.fspath(adapter))
    files = _base_of(named, lora, revision) if lora and named.has(ADAPTER_CONFIG) else named
    if revision is not None and named.revision is None and files.revision is None:
        raise InputError(f"{model} is a folder, which has no revisions: leave out --revision")
    fields = files.read_json(CONFIG)
    if fields is None:
        files.refuse_gguf()
        raise InputError(f"{files.name} has no config.json: give a Hugging Face checkpoint")
    quantization = read_quantization(fields, weights)
    config, spec = read_config(fields)
    generation = _generation_config(files, fields)
    dtype = str(config.dtype).removeprefix("torch.")
    if lora is not None:
        lora = for_model(lora, spec)
        spec = replace(spec, vocabulary=adapted_vocabulary(lora) or spec.vocabulary)
    tokenizer = lora.files if lora and any(map(lora.files.has, VOCABULARY_FILES)) else files
    origin = Origin(
        named.name, named.revision or revision, lora.files.name if lora and adapter else None
    )
    return Checkpoint(model, spec, files, dtype, generation, tokenizer, lora, origin, quantization)


def _generation_config(files: ModelFiles, config: dict[str, Any]) -> dict[str, Any]:
    """The fields of generation_config.json, or else those that config.json has in its place."""
    # A multimodal checkpoint may keep them in text_config. The top level takes precedence.
    nested = config.get("text_config")
    in_config = _without_nulls(nested if isinstance(nested, dict) else {}) | _without_nulls(config)
    stated = files.read_json("generation_config.json")
    if stated is None:
        from transformers import GenerationConfig

        stated = {name: in_config.get(name) for name in GenerationConfig().to_dict()}
    return {"eos_token_id": in_config.get("eos_token_id")} | _without_nulls(stated)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _open_lora(model: ModelFiles, adapter: str | None) -> Adapter | None:
    for weights in (ADAPTER_WEIGHTS, "adapter_model.bin"):
        if model.has(weights) and not model.has(ADAPTER_CONFIG) and adapter is None:
            raise InputError(
                f"{model.name} has {weights} but no {ADAPTER_CONFIG}, so the adapter cannot be "
                f"applied: add that file, or remove {weights} to run the base model"
            )
    if adapter is None:
        return open_adapter(model) if model.has(ADAPTER_CONFIG) else None
    files = find_files(adapter)
    if model.has(ADAPTER_CONFIG) and not files.folder.samefile(model.folder):
        raise InputError(f"{model.name} has an adapter of its own: give --adapter a plain model")
    return open_adapter(files)


def _base_of(files: ModelFiles, lora: Adapter, revision: str | None) -> ModelFiles:
    """The files of the base model for the adapter in `files`."""
    # As in transformers, a hub repository's own weights never count: they may be merged already.
    in_folder = files.revision is None
    if in_folder and files.has(CONFIG) and has_weights(files):
        return files
    remedy = f"give the base as the model, with --adapter {files.name}"
    if not (name := lora.fields["base_model_name_or_path"]):
        raise InputError(f"{files.name} is an adapter with no base_model_name_or_path: {remedy}")
    try:
        base = find_files(name, (revision if in_folder else None) or lora.fields["revision"])
    except InputError as error:
        raise InputError(f"the adapter's base cannot be had ({error}): {remedy}") from error
    names_itself = base.folder == files.folder and base.has(CONFIG)
    if base.has(ADAPTER_CONFIG) and not names_itself:
        raise InputError(f"the adapter's base {one_line(name)} has an adapter itself: {remedy}")
    return base
