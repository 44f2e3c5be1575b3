"""One layer of DeepSpeed's Domino, against the same layer with each all-reduce waited at once.

    pip install deepspeed==0.20.3
    graphfence check benchmarks/check_domino.py [--no-post-layernorm]
    torchrun --nproc-per-node 2 benchmarks/check_domino.py [--no-post-layernorm]

DeepSpeed's CPU accelerator stands in for CUDA, without its shared-memory all-reduce, so that the
collectives go to Gloo. A namespace stands in for Megatron's groups. No line of Domino is changed.
"""

import argparse
import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed.comm
import torch
import torch.distributed as dist
from deepspeed.runtime.domino.transformer import DominoTransformerLayer

WIDTH, HEADS, TOKENS = 256, 4, 128


def make_layer(post_layernorm):
    initialize = partial(torch.nn.init.normal_, std=0.05)
    config = SimpleNamespace(
        apply_residual_connection_post_layernorm=post_layernorm,
        hidden_size=WIDTH,
        ffn_hidden_size=4 * WIDTH,
        num_attention_heads=HEADS,
        kv_channels=WIDTH // HEADS,
        layernorm_epsilon=1e-5,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        gated_linear_unit=False,
        add_bias_linear=True,
        params_dtype=torch.float32,
        perform_initialization=True,
        init_method=initialize,
        output_layer_init_method=initialize,
    )
    groups = SimpleNamespace(
        get_tensor_model_parallel_world_size=dist.get_world_size,
        get_tensor_model_parallel_group=lambda: dist.group.WORLD,
    )
    torch.manual_seed(dist.get_rank())
    return DominoTransformerLayer(config, groups, None, layer_number=1)


def input_gradient(layer):
    torch.manual_seed(100)
    halves = [torch.randn(TOKENS, 2, WIDTH, requires_grad=True) for _ in range(2)]
    output = torch.cat(layer(halves, None))
    (output * torch.randn_like(output)).sum().backward()
    return torch.cat([half.grad for half in halves])


def waited_at_once(tensor, group=None, async_op=False):
    dist.all_reduce(tensor, group=group)
    return SimpleNamespace(wait=lambda: None)


def layer_from_command_line(description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--post-layernorm", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):
        deepspeed.comm.init_distributed("gloo")
    return make_layer(arguments.post_layernorm)


if __name__ == "__main__":
    layer = layer_from_command_line(__doc__)
    with mock.patch.object(deepspeed.comm, "all_reduce", waited_at_once):
        expected = input_gradient(layer)
    errors = [(input_gradient(layer) - expected).norm() / expected.norm() for _ in range(5)]
    if dist.get_rank() == 0:
        print("relative error of the input gradient:", *(f"{error:.2g}" for error in errors))
    dist.destroy_process_group()
