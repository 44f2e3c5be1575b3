"""A gated shared expert, against the block of transformers' Qwen3-Next."""

import pytest
import torch
from checkpoints import EAGER, relative_error
from transformers import AutoConfig
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextSparseMoeBlock

from graphfence.distributed.group import Group
from graphfence.inference.kernels.exact import Exact
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.reference import reference
from graphfence.inference.layers.experts import Experts, SharedExpert
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.norm import Norms
from graphfence.inference.layers.shard import ExactChunks, Shard

EXPERTS = Experts(
    hidden_size=24,
    norms=Norms(eps=1e-6, before="norm"),
    intermediate_size=21,
    count=5,
    chosen=2,
    shared=SharedExpert(intermediate_size=37, module="shared", gate_module="gate"),
)


def their_block():
    config = AutoConfig.for_model(
        "qwen3_next",
        hidden_size=24,
        moe_intermediate_size=21,
        shared_expert_intermediate_size=37,
        num_experts=5,
        num_experts_per_tok=2,
        **EAGER,
    )
    block = Qwen3NextSparseMoeBlock(config).requires_grad_(False)
    for parameter in block.parameters():
        parameter.copy_(torch.randn_like(parameter).mul(0.3).half())
    return block


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kernels", ["reference", "tuned"])
def test_a_gated_shared_expert_is_added_to_the_routed_ones(kernels, exact, tokens):
    torch.manual_seed(0)
    ops, dtype, device, bound = Exact() if exact else reference, torch.float32, "cpu", 1e-5
    if kernels == "tuned":
        ops, dtype = pytest.importorskip("graphfence.inference.kernels.tuned"), torch.float16
        device, bound = "cuda" if torch.cuda.is_available() else "cpu", 4 * torch.finfo(dtype).eps
    shard = Shard(0, 1, range(1), ExactChunks(mlp=16, head_limit=None) if exact else None)
    block, module = their_block(), EXPERTS.build(shard, torch.device(device), dtype)
    shared = block.shared_expert
    module.load_state_dict(
        {
            "norm": torch.ones(24),
            "router.weight": block.gate.weight,
            "gate_up.weight": block.experts.gate_up_proj.flatten(0, 1),
            "down.weight": block.experts.down_proj.flatten(0, 1),
            "shared_gate_up.weight": torch.cat([shared.gate_proj.weight, shared.up_proj.weight]),
            "shared_down.weight": shared.down_proj.weight,
            "shared_router.weight": block.shared_expert_gate.weight,
        }
    )
    for each in module.modules():
        if isinstance(each, Linear):
            each.exact = exact
    hidden = torch.randn(tokens, 24)
    found = module(RankContext(ops, Group(), None), hidden.to(device), hidden.to(device)).cpu()
    expected = block(torch.nn.functional.rms_norm(hidden, (24,), eps=1e-6)[None])[0]
    assert relative_error(found - hidden, expected) < bound
