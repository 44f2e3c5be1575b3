"""Writes `compressed-g-idx`, with the logits of the weights that its library reads from it.

    pip install compressed-tensors==0.12.2
    PYTHONPATH=tests python tests/inference/checkpoints/recorded/record_order.py

Later versions of that library neither write nor read `weight_g_idx`.
"""

from pathlib import Path

import torch
from checkpoints import edit, logits_of, prompt_of, write_checkpoint
from compressed_tensors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import save_file

folder = Path(__file__).with_name("compressed-g-idx")
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
model = write_checkpoint(folder, "llama", tie_word_embeddings=True, **sizes, **heads)
weights = {"num_bits": 4, "group_size": 32, "actorder": "group"}
config = QuantizationConfig(
    config_groups={"group_0": {"targets": ["Linear"], "weights": weights}},
    format="pack-quantized",
    quantization_status="compressed",
    ignore=["lm_head"],
)
compressor, scheme = PackedQuantizationCompressor(), config.config_groups["group_0"].weights
tensors = {name: each.data.bfloat16() for name, each in model.named_parameters()}
for name, module in model.named_modules():
    if name.endswith("_proj"):
        rows, columns = module.weight.shape
        own = {
            "weight_scale": torch.empty(rows, columns // 32).uniform_(0.05, 0.1),
            "weight_g_idx": torch.randperm(columns).int() // 32,
        }
        own |= compressor.compress_weight(
            tensors.pop(f"{name}.weight").float(),
            own["weight_scale"],
            scheme,
            g_idx=own["weight_g_idx"],
        )
        tensors |= {f"{name}.{part}": tensor for part, tensor in own.items()}
        module.weight.data = compressor.decompress_weight(own, scheme)
save_file(tensors, folder / "model.safetensors")
save_file({"logits": logits_of(model, prompt_of(19))}, folder / "logits.safetensors")
edit(folder / "config.json", quantization_config=config.model_dump(mode="json"))
(folder / "generation_config.json").unlink()
