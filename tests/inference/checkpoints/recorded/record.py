"""Writes the checkpoints in this folder, each with the logits that GPTQModel reads from it.

    pip install gptqmodel auto-round
    PYTHONPATH=tests python tests/inference/checkpoints/recorded/record.py [NAME ...]

GPTQModel pins its own PyTorch, so it needs an environment of its own.
"""

import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from checkpoints import logits_of, prompt_of, write_checkpoint, write_tokenizer
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from safetensors.torch import save_file

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_experts": 3, "moe_intermediate_size": 64, "mlp_only_layers": []}
SCATTERED = {"desc_act": True, "act_group_aware": False, "sym": False}


def gptqmodel(base, out, **settings):
    config = QuantizeConfig(**{"group_size": 32, "offload_to_disk": False} | settings)
    model = GPTQModel.load(base, config, device="cpu", dtype=torch.float16)
    model.quantize([{"input_ids": prompt_of(64, n), "attention_mask": [1] * 64} for n in range(16)])
    model.save(out)


def auto_round(base, out, format, sym):
    from auto_round import AutoRound

    rounder = AutoRound(base, bits=4, group_size=32, sym=sym, iters=0, disable_opt_rtn=True)
    rounder.quantize_and_save(out, format=format)


CASES = {
    "gptq4-desc-act": ("llama", gptqmodel, SCATTERED),
    "gptq8-v2": ("llama", gptqmodel, {"bits": 8, "sym": False, "format": "gptq_v2"}),
    "gptq-dynamic": (
        "llama",
        gptqmodel,
        {
            "act_group_aware": False,
            "dynamic": {"-:.*o_proj": {}, "+:.*down_proj": {"bits": 8, "group_size": -1}},
        },
    ),
    "gptq4-experts": ("qwen3_moe", gptqmodel, SCATTERED),
    "awq": ("llama", gptqmodel, {"quant_method": "awq", "format": "gemm", "sym": False}),
    "auto-round-gptq": ("llama", auto_round, {"format": "auto_gptq", "sym": True}),
    "auto-round-awq": ("llama", auto_round, {"format": "auto_awq", "sym": False}),
}


def record(name, base, out):
    family, quantize, settings = CASES[name]
    model = write_checkpoint(base, family, **SIZES, **(EXPERTS if "moe" in family else {}))
    # Groups whose zero is 0, which version 1 of GPTQ stores as -1.
    model.model.layers[0].self_attn.v_proj.weight.data[3::11].abs_()
    model.half().save_pretrained(base)
    write_tokenizer(base)
    quantize(base, out, **settings)
    [config] = Path(out).rglob("config.json")
    backend = BACKEND.TORCH_AWQ if "awq" in name else BACKEND.TORCH
    read = GPTQModel.load(str(config.parent), device="cpu", backend=backend, dtype=torch.float16)
    folder = Path(__file__).with_name(name)
    folder.mkdir(exist_ok=True)
    shutil.copyfile(config, folder / config.name)
    [weights] = config.parent.glob("model*.safetensors")
    shutil.copyfile(weights, folder / "model.safetensors")
    for module in read.model.float().modules():
        if "awq" in name and hasattr(module, "qweight"):
            # Its layer for AWQ rounds to float16, whatever it is given.
            weight = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, 32)
            module.forward = partial(F.linear, weight=weight.T, bias=module.bias)
    logits = logits_of(read.model, prompt_of(19))
    save_file({"logits": logits}, folder / "logits.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with TemporaryDirectory() as base, TemporaryDirectory() as out:
            record(name, base, out)
