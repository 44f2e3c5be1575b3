"""Weights in safetensors files. Nothing else is opened: a pickle can run code."""

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.files import ModelFiles

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
FLOATS = ("F64", "F32", "F16", "BF16")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    **dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), torch.uint8),
}
_UNDESCRIBED = "with no scales that a quantization_config in config.json describes"
# The config fields to name when a tensor is missing or misshapen. The first match counts.
_CALLED_FOR_BY = {
    r"linear_attn": "layer_types and num_hidden_layers",
    r"per_layer": "hidden_size_per_layer_input",
    r"feedforward_layernorm_[12]": "enable_moe_block",
    r"self_attn.*bias": "attention_bias",
    r"self_attn\.q_[ab]_": "q_lora_rank",
    r"layers\.0\.self_attn\.q_proj": "model_type, and q_lora_rank if it has one",
    r"self_attn\.[qk]_norm": "model_type, and use_qk_norm if it has one",
    r"experts\.[1-9]": "num_local_experts, num_experts or n_routed_experts",
    r"mlp.*bias": "mlp_bias",
    r"lm_head": "tie_word_embeddings",
    r"layers\.[1-9]": "num_hidden_layers",
    r"": "model_type",
}
_SIZED_BY = {
    r"linear_attn": (
        "linear_num_key_heads, linear_num_value_heads, linear_key_head_dim, linear_value_head_dim, "
        "linear_conv_kernel_dim and hidden_size"
    ),
    r"shared_expert\.": "hidden_size and shared_expert_intermediate_size",
    r"per_layer": "hidden_size_per_layer_input, vocab_size_per_layer_input and num_hidden_layers",
    r"self_attn\.(q|kv)_[ab]_": (
        "q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, "
        "num_attention_heads and hidden_size"
    ),
    r"self_attn": "hidden_size, num_attention_heads, num_key_value_heads and head_dim",
    r"router|\.gate\.": "hidden_size, and num_local_experts, num_experts or n_routed_experts",
    r"shared_experts": "hidden_size, moe_intermediate_size and n_shared_experts",
    r"experts": "hidden_size, and moe_intermediate_size or intermediate_size",
    r"shared_mlp": "hidden_size and shared_intermediate_size",
    r"mlp": "hidden_size and intermediate_size",
    r"embed_tokens|lm_head": "hidden_size and vocab_size",
    r"": "hidden_size",
}


@dataclass(frozen=True, slots=True)
class Entry:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, block: tuple[range, ...]) -> Tensor:
        return self.mapped()[tuple(slice(part.start, part.stop) for part in block)]

    def mapped(self) -> Tensor:
        """The whole stored tensor, with 8-bit floats as uint8.

        It is mapped anew for each block, or every page touched would stay resident.
        """
        status = self.file.stat()
        start, header = _header(self.file, status.st_size, status.st_ctime_ns)
        stored = header[self.name]
        first, end = stored["data_offsets"]
        data = np.memmap(self.file, np.uint8, "c", start + first, end - first)
        return torch.from_numpy(data).view(_DTYPES[stored["dtype"]]).view(stored["shape"])


@functools.lru_cache(maxsize=4)
def _header(file: Path, *version: int) -> tuple[int, dict[str, Any]]:
    """The offset of the data, and the header, which `safe_open` would parse for every block."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        return 8 + size, json.loads(stream.read(size))


@dataclass(frozen=True, slots=True)
class StoredWeights:
    entries: Mapping[str, Entry]

    def require(self, name: str, shape: tuple[int, ...] | None = None) -> None:
        entry = self.entries.get(name)
        if entry is None:
            packed = (name.removesuffix("weight") + part for part in ("qweight", "weight_packed"))
            if found := next((each for each in packed if each in self.entries), None):
                raise InputError(f"the weights have {found}, {_UNDESCRIBED}")
            field = _first_match(_CALLED_FOR_BY, name)
            raise InputError(f"the weights lack {name}, which config.json calls for: see {field}")
        if entry.dtype not in FLOATS:
            raise InputError(f"{name} is quantized to {entry.dtype}, {_UNDESCRIBED}")
        if shape is not None and entry.shape != shape:
            raise InputError(
                f"{name} is {list(entry.shape)} in {entry.file.name}, "
                f"but config.json calls for {list(shape)}: see {_first_match(_SIZED_BY, name)}"
            )

    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        out.copy_(self.entries[name].read(block))

    def same_matrix(self, first: str, second: str) -> bool:
        shape = self.entries[first].shape
        if self.entries[second].shape != shape:
            return False
        for start in range(0, shape[0], 1024):
            block = (range(shape[0])[start : start + 1024], range(shape[1]))
            pair = torch.empty(2, len(block[0]), shape[1], device="cpu")
            self.read_into(pair[0], first, shape, block)
            self.read_into(pair[1], second, shape, block)
            if not torch.equal(pair[0], pair[1]):
                return False
        return True


def _first_match(table: Mapping[str, str], name: str) -> str:
    return next(fields for pattern, fields in table.items() if re.search(pattern, name))


def has_weights(files: ModelFiles) -> bool:
    """Pickled weights count too, so that they are refused instead of being overlooked."""
    return any(
        map(files.has, (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"))
    )


def open_weights(files: ModelFiles) -> StoredWeights:
    """Reads the headers, which is enough to find a file that is missing or cut short."""
    names = weight_files(files)
    files.fetch(names)
    entries: dict[str, Entry] = {}
    for path in (files.folder / name for name in names):
        if not os.path.isfile(path) and names == [_SINGLE]:
            files.refuse_gguf()
            raise InputError(
                f"{files.name} has no {_SINGLE} and no {_INDEX}. "
                "Pickled weights (.bin, .pt) are never loaded: convert them to safetensors"
            )
        if not os.path.isfile(path):
            raise InputError(
                f"{_INDEX} names {one_line(path)}, which is missing: download it again"
            )
        entries |= read_header(path)
    return StoredWeights(entries)


def read_header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "pt") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: Entry(path, name, tuple(view.get_shape()), view.get_dtype())
                for name, view in views.items()
            }
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is truncated or damaged ({one_line(error)}): download it again"
        ) from error


def weight_files(files: ModelFiles) -> list[str]:
    """The names of the files that hold the weights, relative to the model's folder."""
    index = None if (files.folder / _SINGLE).is_file() else files.read_json(_INDEX)
    if index is None:
        return [_SINGLE]
    if not isinstance(index.get("weight_map"), dict):
        raise InputError(f"{files.folder / _INDEX} has no weight_map")
    names = sorted(set(map(str, index["weight_map"].values())))
    for name in names:
        # Only the name is checked, since the hub's cache is made of links that leave the folder.
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise InputError(
                f"{_INDEX} names {one_line(name)}, which is outside the model's folder"
            )
    return names
