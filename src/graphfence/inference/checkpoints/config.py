"""Turns a Hugging Face `config.json` into a `Spec`, through the family of its `model_type`."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphfence.errors import InputError, one_line
from graphfence.inference.models.family import families, per_layer_fields
from graphfence.inference.models.fields import require_among, require_count, shown, unsupported
from graphfence.inference.models.spec import Spec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# These limits exceed any real model. They keep a bad config from filling the host's memory.
_MOST = {
    "num_hidden_layers": 1 << 12,
    "head_dim": 1 << 16,
    "global_head_dim": 1 << 16,
    "qk_rope_head_dim": 1 << 16,
    "n_routed_experts": 1 << 10,
    "linear_num_value_heads": 1 << 12,
    "linear_conv_kernel_dim": 1 << 4,
    "num_experts": 1 << 10,
    "num_local_experts": 1 << 10,
}
# transformers applies these fields in every family, and we support only the values listed here.
_ONLY: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "configuration_files": (None, [], ["config.json"]),
    "transformers_weights": (None, "model.safetensors", "model.safetensors.index.json"),
}


def read_config(fields: dict[str, Any]) -> tuple["PreTrainedConfig", Spec]:
    """Only transformers' own classes are used: a config's `auto_map` is never followed."""
    _refuse_unsupported(fields)
    from transformers import AutoConfig

    if fields["model_type"] == "mistral" and "layer_types" in fields:
        # transformers makes the same switch, because its Mistral has a window in every layer.
        fields = {**fields, "model_type": "ministral"}
    try:
        config = AutoConfig.for_model(**json.loads(json.dumps(fields), object_hook=_number))
        return config, _read(config)
    except InputError:
        raise
    except Exception as error:  # transformers validates with errors of many classes
        raise InputError(f"config.json is not valid: {one_line(error)}") from error


def _read(config: Any) -> Spec:
    readers = families()[config.model_type]
    if None in readers:
        return readers[None](config)
    text = config.text_config
    require_among("in text_config, model_type", text.model_type, list(map(str, readers)))
    # The head belongs to the wrapper, so the wrapper's config says whether it is tied.
    return replace(readers[text.model_type](text), tied=bool(config.tie_word_embeddings))


def _number(value: dict[str, Any]) -> object:
    """transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    if (model_type := fields.get("model_type")) not in tuple(families()):
        raise InputError(
            f"model_type {shown(model_type)} is not supported: use one that "
            "docs/inference/models.md lists, such as llama, mistral or qwen3, or load it with "
            "transformers and call graphfence.parallelize(model)"
        )
    nested = [name for name in families()[model_type] if name is not None]
    classes = fields.get("architectures") or []
    for name in classes if isinstance(classes, list) else [classes]:
        if not str(name).endswith("ForConditionalGeneration" if nested else "ForCausalLM"):
            raise InputError(
                f"architectures has {one_line(name)}, which is not a language model: "
                "use a ...ForCausalLM checkpoint"
            )
    per_layer = per_layer_fields(fields["model_type"])
    # A model that has experts in every layer may have no other size of MLP.
    unneeded = {"intermediate_size"} - fields.keys() if "moe_intermediate_size" in fields else ()
    _refuse_values(fields, () if nested else tuple(name for name in _SIZES if name not in unneeded))
    _refuse_per_layer(fields, () if nested else per_layer)
    if nested:
        if not isinstance(text := fields.get("text_config"), dict):
            raise unsupported("text_config", text)
        require_among("in text_config, model_type", text.get("model_type", nested[0]), nested)
        # Published configs of this kind leave out the sizes that have their default values.
        _refuse_values(text, tuple(name for name in _SIZES if name in text))
        _refuse_per_layer(text, per_layer)


def _refuse_per_layer(fields: dict[str, Any], supported: tuple[str, ...]) -> None:
    """transformers lets `per_layer_config` override any field for any layer."""
    if (layers := fields.get("per_layer_config")) is None:
        return
    for own in layers.values() if isinstance(layers, dict) else [None]:
        if not isinstance(own, dict) or own.keys() - supported:
            raise unsupported("per_layer_config", layers)
        _refuse_values(own, tuple(own))


def _refuse_values(fields: dict[str, Any], sizes: tuple[str, ...]) -> None:
    for name, values in _ONLY.items():
        if name in fields and fields[name] not in values:
            raise unsupported(name, fields[name])
    for name, most in _MOST.items():
        if type(fields.get(name)) is int and fields[name] > most:
            raise InputError(f"config.json has {name} = {fields[name]}, but the most is {most}")
    for name in sizes:
        require_count(name, fields.get(name))
