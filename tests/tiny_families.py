"""Tiny random transformers models of any family, and how their shards differ from them."""

import copy
import warnings

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from graphfence import GraphfenceError, InputError, parallelize

SIZES = {
    "vocab_size": 101,
    "vocab_size_per_layer_input": 101,
    "hidden_size": 48,
    "intermediate_size": 56,
    "intermediate_size_mlp": 56,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 20,
    "shared_intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rotary_dim": 4,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "sliding_window": 9,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
}


def tiny(family, **changes):
    """Every parameter is random, norms and biases too, and large enough to matter."""
    usual = AutoConfig.for_model(family)
    sizes = SIZES | (LATENT if hasattr(usual, "kv_lora_rank") else {})
    stored = {name: usual.attribute_map.get(name, name) for name in sizes}
    known = {name: size for name, size in sizes.items() if stored[name] in vars(usual)}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **known | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def relative_error(got, wanted):
    return ((got - wanted).norm() / wanted.norm().clamp(min=1e-12)).item()


def training_error(sharded, whole, tokens):
    """Of what one step of SGD changes in the logits. Or the words of a refusal."""
    changes = []
    for model in (sharded, whole):
        before = model(tokens).logits
        try:
            before.square().mean().log().backward()
        except GraphfenceError as refusal:
            return str(refusal)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        changes.append((model(tokens).logits - before).detach())
    return relative_error(*changes)


def compare(family, changes=None):
    """On a rank: a refusal's words, or how far the sharded model is from the whole one."""
    whole = tiny(family, **changes or {})
    tokens = torch.randint(3, 101, (2, 14))
    sharded = copy.deepcopy(whole)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            parallelize(sharded)
        except InputError as refusal:
            with torch.no_grad():
                assert torch.equal(sharded(tokens).logits, whole(tokens).logits)
            return str(refusal)
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    ours, theirs = (
        model.generate(
            tokens,
            attention_mask=mask,
            min_new_tokens=4,
            max_new_tokens=4,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for model in (sharded, whole)
    )
    with torch.no_grad():
        error = relative_error(sharded(tokens).logits, whole(tokens).logits)
    return {
        "logits": max(error, relative_error(torch.stack(ours.logits), torch.stack(theirs.logits))),
        "same tokens": torch.equal(ours.sequences, theirs.sequences),
        "training": training_error(sharded, whole, tokens),
        "share": sharded.num_parameters() / whole.num_parameters(),
        "tied": sharded.get_input_embeddings().weight is sharded.get_output_embeddings().weight,
        "warnings": [str(each.message) for each in said],
    }
