"""PyTorch's own parallelisms, and our runtime, are clean and compute what they do unchecked."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, report_of
from rank_pool import DEVICES, on_ranks
from torch import nn

from graphfence import LLM


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return self.down(self.up(x).relu())


def ddp(model, device):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def ddp_with_a_hook(model, device):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def fsdp2(model, device):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2_offloaded(model, device):
    from torch.distributed import fsdp

    mesh = dist.init_device_mesh(device, (1, 2), mesh_dim_names=("replicas", "shards"))
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    offload = fsdp.CPUOffloadPolicy(pin_memory=device == "cuda")
    for module in (model.up, model.down, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    return model


def fsdp1(model, device):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy, home = wrap.ModuleWrapPolicy([nn.Linear]), model.up.weight.device
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=home, use_orig_params=True
    )


def dtensor(model, device):
    from torch.distributed.tensor import parallel

    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def trained(wrap, device, compiled):
    torch.manual_seed(0)
    model = wrap(Net().to(device), device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    forward, losses = torch.compile(model) if compiled else model, []
    for _ in range(3):
        loss = forward(torch.randn(4, 16, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def train_both_ways(name, device, compiled):
    losses = []
    report = report_of(
        lambda: losses.extend(trained(globals()[name], device, compiled)),
        f"{name}_{'compiled' if compiled else 'eager'}",
        device,
    )
    return report, losses, trained(globals()[name], device, compiled)


@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        *product(["ddp", "ddp_with_a_hook", "fsdp2", "dtensor"], [False, True]),
        *product(["fsdp2_offloaded", "fsdp1"], [False]),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_training_is_clean_and_unchanged(device, name, compiled):
    for report, checked, unchecked in on_ranks(
        train_both_ways, name, device, compiled, device=device
    ):
        assert_judged(report, ())
        assert checked == unchecked
        assert report.coverage.collectives >= 6
        assert bool(report.coverage.kernels) == compiled


def generate(mode, device, collectives):
    def program():
        with LLM("random:micro", mode=mode, device=device, collectives=collectives) as llm:
            llm.generate("The river", max_new_tokens=4, temperature=0, ignore_eos=True)

    return report_of(program, f"runtime_{mode}_{collectives}", device)


@pytest.mark.gpu
@pytest.mark.parametrize("collectives", ["nccl", "symmetric"])
@pytest.mark.parametrize("mode", ["eager", "compile", "reduce-overhead", "graph"])
def test_our_runtime_is_clean_on_the_gpu(mode, collectives):
    report, _ = on_ranks(generate, mode, "cuda", collectives, device="cuda")
    assert_judged(report, ())
    assert report.coverage.kernels and not report.coverage.unseen
    assert bool(report.coverage.replays) == (mode in ("reduce-overhead", "graph"))
    assert any("dependent launch" in what for what in report.coverage.trusted) == (
        torch.cuda.get_device_capability() >= (9, 0)
    )
