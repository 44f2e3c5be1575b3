"""A checkpoint in transformers, for parity and bench to compare with."""

from typing import Any

import torch
from safetensors.torch import load_file

from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.files import ModelFiles
from graphfence.inference.checkpoints.stored import weight_files


def load_pretrained(files: ModelFiles, device: torch.device | str, dtype: torch.dtype) -> Any:
    """The weights must have been fetched."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

    # Read here, because transformers refuses JSON as some editors save it.
    config, _ = read_config(files.read_json("config.json") or {})
    stated = files.read_json("generation_config.json")
    weights: dict[str, torch.Tensor] = {}
    for name in weight_files(files):
        weights |= load_file(files.folder / name)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = model_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        generation_config=(
            GenerationConfig.from_dict(stated)
            if stated
            else GenerationConfig.from_model_config(config)
        ),
        dtype=dtype,
    )
    return model.to(device)
