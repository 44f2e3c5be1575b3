"""Shards transformers' GPT-2, and checks it against the whole model and across modes.

torchrun --nproc-per-node 2 examples/shard_gpt2.py
"""

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import graphfence


def gpt2_plan(heads):
    return {
        "transformer.wte": "vocabulary",
        "transformer.h.*.attn.c_attn": {"style": "column", "heads": heads, "fused": 3},
        "transformer.h.*.attn.split_size": {"style": "count", "heads": heads},
        "transformer.h.*.attn.c_proj": {"style": "row", "heads": heads},
        "transformer.h.*.mlp.c_fc": "column",
        "transformer.h.*.mlp.c_proj": "row",
        "lm_head": "gather",
    }


def main():
    # The same seed on every rank. For real weights: GPT2LMHeadModel.from_pretrained("gpt2").
    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_head=5, n_embd=80, use_cache=False)
    model = GPT2LMHeadModel(config).eval()
    tokens = torch.randint(config.vocab_size, (2, 8))
    whole = model(tokens).logits

    graphfence.parallelize(model, gpt2_plan(config.n_head))
    torch.testing.assert_close(model(tokens).logits, whole)
    graphfence.assert_parity(model, tokens, backend="graphfence")
    held = sum(parameter.numel() for parameter in model.parameters())
    print(f"rank {dist.get_rank()} holds {held:,} parameters and agrees with the whole model")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
