"""A format that is not supported, or tensors that do not fit it, are refused before loading."""

import json
import shutil

import pytest
import torch
from checkpoints import edit
from quantizers import RECORDED
from safetensors.torch import load_file, save_file

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.quantized.config import read_quantization
from graphfence.inference.checkpoints.weights import find_weights

DOWN = "model.layers.0.mlp.down_proj"
GPTQ = {"quant_method": "gptq", "bits": 4}


def compressed(weights=(), **fields):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, **dict(weights)}}
    usual = {"format": "pack-quantized", "config_groups": {"0": group}}
    return {"quant_method": "compressed-tensors", **usual, **fields}


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({"load_in_4bit": True}, "quant_method = None"),
        ("gptq", "not a JSON object"),
        (GPTQ | {"bits": 3}, "bits = 3"),
        (GPTQ | {"bits": "4"}, "bits = '4'"),
        (GPTQ | {"group_size": 0}, "group_size = 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format = 'gptq_v2'"),
        (GPTQ | {"rotation": "hadamard"}, "has rotation"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "not valid"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "bits = 2"),
        ({"quant_method": "awq", "version": "GEMV"}, "version = 'GEMV'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two sizes"),
        (compressed(format="nvfp4-pack-quantized"), "format = 'nvfp4-pack-quantized'"),
        (compressed(format="dense"), "format = 'dense'"),
        (compressed(transform_config={"config_groups": {}}), "has transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(ignore=["re:*"]), "not valid"),
        (compressed(config_groups=["Linear"]), "not valid"),
        (compressed({"num_bits": 2}), "num_bits = 2"),
        (compressed({"type": "float"}), "num_bits = 4"),
        (compressed({"strategy": "tensor_group"}), "strategy = 'tensor_group'"),
    ],
)
def test_another_format(stated, words):
    with pytest.raises(InputError, match=words):
        read_quantization({"quantization_config": stated})


def test_weights_that_cannot_be_had():
    with pytest.raises(InputError, match="no weights 'int3': use one of fp8, int8, int4, lossless"):
        open_checkpoint("random:micro", weights="int3")
    with pytest.raises(InputError, match=r"already quantized \(awq\): leave out --weights"):
        open_checkpoint(str(RECORDED / "awq"), weights="int8")
    with pytest.raises(InputError, match="MLX"):
        read_quantization({"quantization": {"bits": 4, "group_size": 64}})


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RECORDED / "gptq4-desc-act", tmp_path / "copy")


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("scales", lambda t: t.T, r"scales is \[64, 8\] .* calls for \[8, 64\]"),
        ("scales", lambda t: t[:1], r"scales is \[1, 64\]"),
        ("scales", lambda t: t.to(torch.uint8), "scales is U8"),
        ("qweight", lambda t: t[1:], r"qweight is \[31, 64\]"),
        ("qweight", lambda t: t.view(torch.int16), "qweight is I16"),
        ("qzeros", None, f"lack {DOWN}.qzeros"),
        ("g_idx", None, f"lack {DOWN}.g_idx"),
        ("g_idx", lambda t: t + 1, "groups that have no scales"),
        ("g_idx", lambda t: t[1:], r"g_idx is \[255\]"),
    ],
)
def test_a_tensor_that_does_not_fit(part, change, words, folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensor = tensors.pop(f"{DOWN}.{part}")
    if change:
        tensors[f"{DOWN}.{part}"] = change(tensor).contiguous()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=words):
        find_weights(open_checkpoint(str(folder)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"group_size": 64}, "scales is .* quantization_config's groups"),
        ({"bits": 8}, "qweight is"),
        ({"quant_method": "awq", "format": None, "checkpoint_format": None}, "qweight is"),
        ({"dynamic": {"-:.*down_proj": {}}}, "leaves that module unquantized"),
        (None, "have .*qweight, with no scales that a quantization_config"),
    ],
)
def test_a_config_that_describes_other_tensors(change, words, folder):
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit(folder / "config.json", quantization_config=change and stated | change)
    with pytest.raises(InputError, match=words):
        find_weights(open_checkpoint(str(folder)))
