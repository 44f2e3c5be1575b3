"""Tiny quantized checkpoints, each written and read back by the library that defines its format."""

from pathlib import Path

import torch
from checkpoints import EAGER, edit, write_checkpoint
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)

# Written by libraries that the tests cannot install. The scripts are there too.
RECORDED = Path(__file__).parent / "inference" / "checkpoints" / "recorded"
# At 3 ranks the shards' edges are at 48 and 96 of 128 columns, and at 144 and 272 of 384.
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def write_compressed(folder, groups, ignore=("lm_head",), format=None, family="llama", **sizes):
    """`groups` has the arguments of each scheme. Returns the model, decompressed."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = write_checkpoint(folder, family, **SIZES | sizes)
    schemes = {f"group_{i}": {"targets": ["Linear"], **group} for i, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    if len(groups) > 1:
        # transformers gives a module that several targets match the wrong one's scheme.
        compressor.decompress_model(model)
        return model
    settings = CompressedTensorsConfig(run_compressed=False)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings
    )


def _calibrate(module, weights):
    """Scales and zeros that differ everywhere, so that a misplaced one shows."""
    most = 448 if weights.type == "float" else 2 ** (weights.num_bits - 1)
    module.weight_scale.data.uniform_(0.4 / most, 0.8 / most)
    if hasattr(module, "weight_zero_point"):
        zeros = torch.randint(-most // 4, most // 4, module.weight_zero_point.shape)
        module.weight_zero_point.data.copy_(zeros * (not weights.symmetric))


def write_block_fp8(folder, block, scale_fmt="float", family="llama", **sizes):
    """transformers quantizes only on a GPU, so its operation is called on each tensor."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    write_checkpoint(folder, family, **SIZES | sizes)
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantize = Fp8Quantize(type("Quantizer", (), {"quantization_config": config})).convert
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= quantize({name: tensors[name]})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config=config.to_dict())
    return AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        quantization_config=FineGrainedFP8Config(dequantize=True),
        **EAGER,
    )


def write_mxfp4(folder):
    """Every byte is a pair of codes, so random ones stand in for a writer, which needs a GPU."""
    write_checkpoint(folder, "gpt_oss", **SIZES | {"intermediate_size": 160})
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    settings = {"quantization_config": Mxfp4Config(dequantize=True), **EAGER}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings).float()
