"""Trains one layer of DeepSpeed's Domino behind a linear layer, with the same work on any ranks.

    pip install deepspeed==0.20.3
    graphfence parity benchmarks/parity_domino.py [--no-post-layernorm]

The layer and its stand-ins are those of check_domino.py. No line of Domino is changed.
"""

import torch
import torch.distributed as dist
from check_domino import TOKENS, WIDTH, layer_from_command_line


def shard_seeded_weights(layer):
    """Gives each rank its slice of one set of weights. Domino draws each rank's on its own."""
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    for name, weight in layer.named_parameters():
        if weight.ndim == 2:
            is_row_parallel = "dense" in name or "fc2" in name
            shape = list(weight.shape)
            shape[is_row_parallel] *= world
            weight.data.copy_(0.05 * torch.randn(shape).chunk(world, int(is_row_parallel))[rank])


layer = layer_from_command_line(__doc__)
shard_seeded_weights(layer)
model = torch.nn.ModuleDict({"embed": torch.nn.Linear(WIDTH, WIDTH), "domino": layer})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, targets in torch.randn(3, 2, TOKENS, 4, WIDTH):
    halves = [model["embed"](half) for half in inputs.chunk(2, dim=1)]
    output = torch.cat(model["domino"](halves, None), dim=1)
    torch.nn.functional.mse_loss(output, targets).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
