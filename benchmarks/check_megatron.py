"""megatron-core's interleaved pipeline with overlapped sends, against the model on one rank.

    pip install --no-deps megatron-core==0.16.1
    graphfence check benchmarks/check_megatron.py [--no-deallocate]
    torchrun --nproc-per-node 2 benchmarks/check_megatron.py [--no-deallocate]

The schedule asks for CUDA in two ways, `torch.cuda.current_device()` and `torch.zeros` with
`device="cuda"`. Both get the CPU here. No line of Megatron is changed.
"""

import argparse
import warnings
from unittest import mock

import torch
import torch.distributed as dist

with warnings.catch_warnings(action="ignore"):
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

WIDTH, TOKENS, CHUNKS, MICROBATCHES = 256, 512, 2, 4


def make_layer(index):
    torch.manual_seed(index)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())


class Chunk(torch.nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, stage):
        super().__init__()
        self.config, self.vp_stage = config, stage
        self.index = stage * dist.get_world_size() + dist.get_rank()
        self.layer = make_layer(self.index)

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, batch):
        return self.layer(batch if self.received is None else self.received)


def forward_step(batches, chunk):
    return chunk(next(batches)), lambda output: (output.square().mean(), {})


def zeros_on_the_cpu(*args, device=None, zeros=torch.zeros, **kwargs):
    return zeros(*args, **kwargs)


def gradient_error(deallocate):
    ranks = dist.get_world_size()
    config = TransformerConfig(
        num_layers=ranks * CHUNKS,
        hidden_size=WIDTH,
        num_attention_heads=4,
        pipeline_model_parallel_size=ranks,
        virtual_pipeline_model_parallel_size=CHUNKS,
        pipeline_dtype=torch.float32,
        overlap_p2p_comm=True,
        batch_p2p_comm=False,
        deallocate_pipeline_outputs=deallocate,
    )
    chunks = [Chunk(config, stage) for stage in range(CHUNKS)]
    whole = torch.nn.Sequential(*map(make_layer, range(ranks * CHUNKS)))
    batches = [torch.randn(TOKENS, 1, WIDTH) for _ in range(MICROBATCHES)]
    whole(torch.cat(batches)).square().mean().backward()
    with (
        mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
        mock.patch.object(torch, "zeros", zeros_on_the_cpu),
    ):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in chunks],
            model=chunks,
            num_microbatches=MICROBATCHES,
            seq_length=TOKENS,
            micro_batch_size=1,
        )
    pairs = [(chunk.layer[0].weight.grad, whole[chunk.index][0].weight.grad) for chunk in chunks]
    return max((got - expected).norm() / expected.norm() for got, expected in pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--deallocate", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(
        pipeline_model_parallel_size=dist.get_world_size(),
        virtual_pipeline_model_parallel_size=CHUNKS,
    )
    errors = [gradient_error(arguments.deallocate) for _ in range(5)]
    if dist.get_rank() == 0:
        print("relative error of the weight gradients:", *(f"{error:.2g}" for error in errors))
    dist.barrier()
    dist.destroy_process_group()
