"""A checkpoint in transformers and peft, for parity and bench to compare with.

They read the files themselves, and nothing here uses our reading: a reference that shared a
mistake of ours would agree with it.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open

from graphfence.errors import InputError

_ADAPTER, _INDEX = "adapter_config.json", "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class Origin:
    """The model and adapter as the user named them: folders, or hub ids already downloaded."""

    model: str
    revision: str | None = None
    adapter: str | None = None


class NoReference(InputError):
    """transformers cannot run this model here. The short `reason` is not a fault of ours."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def load_pretrained(origin: Origin, device: torch.device | str, dtype: torch.dtype) -> Any:
    """Loads the model in transformers. With an adapter, this is peft's unmerged model."""
    base = _folder(origin.model, origin.revision)
    adapter = _folder(origin.adapter, None) if origin.adapter else base
    if not (adapter / _ADAPTER).exists():
        return _load_base(base, dtype).to(device)
    if not find_spec("peft"):
        message = "transformers needs peft to run an adapter: pip install peft"
        raise NoReference(message, "peft is not installed")
    from peft import PeftConfig, PeftModel

    with _in_utf8(adapter) as readable:
        is_local = os.path.isdir(origin.model)
        has_weights = is_local and any(base.glob("model.safetensors*"))
        if adapter == base and not (has_weights and (base / "config.json").exists()):
            config = PeftConfig.from_pretrained(readable)
            revision = (origin.revision if is_local else None) or config.revision
            base = _folder(str(config.base_model_name_or_path), revision)
        with safe_open(adapter / "adapter_model.safetensors", "pt") as file:
            # Some multimodal checkpoints also load as a text model, on which this may be trained.
            as_text = any(key.startswith("base_model.model.model.layers.") for key in file.keys())  # noqa: SIM118
            model = _load_base(base, dtype, as_text)
            # An adapter with new tokens was trained on a resized model, so resize this one too.
            for key in file.keys():  # noqa: SIM118
                if ".embed_tokens." in key and key.endswith(".weight"):
                    rows = file.get_slice(key).get_shape()[0]
                    model.resize_token_embeddings(rows, mean_resizing=False)
        return PeftModel.from_pretrained(model, readable, torch_device="cpu").to(device).eval()


def _folder(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path).resolve()
    return Path(
        snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
    )


def _load_base(folder: Path, dtype: torch.dtype, as_text: bool = False) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    with _in_utf8(folder) as readable:
        Path(readable, _ADAPTER).unlink(missing_ok=True)
        config = AutoConfig.from_pretrained(readable, trust_remote_code=False)
        # Ministral's attention fails on the None that its own config class leaves here.
        if vars(text := config.get_text_config()).get("head_dim", 0) is None:
            text.head_dim = text.hidden_size // text.num_attention_heads
        if stated := getattr(config, "quantization_config", None):
            config.quantization_config = _dequantizing(stated)
        auto: Any = (
            AutoModelForCausalLM if text is config or as_text else AutoModelForImageTextToText
        )
        model = auto.from_pretrained(
            readable, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    stacked = [each for name, each in model.named_parameters() if ".experts." in name]
    # Even when it dequantizes, transformers 5.17 leaves MXFP4 experts in bfloat16, and lets
    # compressed-tensors round the activations.
    for each in stacked:
        each.data = each.to(dtype)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            module.quantization_enabled = False
    # transformers' grouped product of experts needs rows that are a multiple of 16 bytes.
    if any(size % 8 for each in stacked for size in each.shape[1:]):
        model.set_experts_implementation("eager")
    return model


def _dequantizing(stated: dict[str, Any]) -> dict[str, Any]:
    """Has transformers dequantize the weights, so that it does not quantize the activations."""
    method = stated.get("quant_method")
    if method in ("gptq", "awq"):
        message = f"transformers runs {method} only with another library's 16-bit kernels"
        raise NoReference(message, f"transformers cannot dequantize {method}")
    if method != "compressed-tensors":
        return stated | {"dequantize": True}
    if not find_spec("compressed_tensors"):
        message = "transformers needs its library for this format: pip install compressed-tensors"
        raise NoReference(message, "compressed-tensors is not installed")
    return stated | {"dequantize": True, "run_compressed": False}


@contextmanager
def _in_utf8(folder: Path) -> Iterator[str]:
    """Links to the files, with the JSON rewritten: transformers refuses what some editors save."""
    with TemporaryDirectory(prefix="graphfence-") as copy:
        for path in folder.iterdir():
            if path.name not in ("config.json", "generation_config.json", _ADAPTER, _INDEX):
                Path(copy, path.name).symlink_to(path)
            elif path.name != _INDEX or not (folder / "model.safetensors").exists():
                # An index from another tool may lack the metadata that transformers updates.
                empty: dict[str, Any] = {"metadata": {}} if path.name == _INDEX else {}
                Path(copy, path.name).write_text(json.dumps(empty | json.loads(path.read_bytes())))
        yield copy
