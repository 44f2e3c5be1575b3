"""A checkpoint in transformers, for parity and bench to compare with."""

from typing import Any

import torch

from graphfence.models.config import read_config
from graphfence.models.files import ModelFiles


def load_pretrained(files: ModelFiles, device: torch.device | str, dtype: torch.dtype) -> Any:
    """The weights must have been fetched."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    # Read here, because transformers refuses JSON as some editors save it.
    config, _ = read_config(files.read_json("config.json") or {})
    stated = files.read_json("generation_config.json")
    model: Any = AutoModelForCausalLM.from_pretrained(
        files.folder,
        config=config,
        generation_config=(
            GenerationConfig.from_dict(stated)
            if stated
            else GenerationConfig.from_model_config(config)
        ),
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
    )
    return model.to(device)
