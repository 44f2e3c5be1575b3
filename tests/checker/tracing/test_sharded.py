"""Writes that miss a DTensor, and FSDP's collectives that pair different modules."""

import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, report_of
from rank_pool import on_ranks
from torch import nn

from graphfence.compat import sharded
from graphfence.compat.hooks import hook


def written_and_read_back(weight):
    rows = weight[:2]
    rows.zero_()
    assert not rows.full_tensor().any()
    return weight.sum()


def scaled_for_rank_zero(weight):
    rows = weight[:2].mul_(2)
    return dist.get_rank() or rows.to_local().tolist()


def scaled_beside_another_slice(weight):
    first = weight[:2].mul_(2)
    return first + weight[2:4]


def written_back(weight):
    from torch.distributed.tensor import distribute_tensor

    rows = weight[:4].zero_()
    whole = rows.to_local().repeat(2, 1)
    weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements))
    return weight.sum()


LOST = {
    "an assignment": lambda w: w.__setitem__(slice(0, 2), w[2:4]),
    "a row": lambda w: w[3].fill_(2),
    "a chunk": lambda w: w.chunk(2)[1].mul_(2),
    "through data": lambda w: w.narrow(0, 1, 2).data.zero_(),
    "through to_local": lambda w: w[1:].to_local().add_(1),
    "in inference mode": torch.inference_mode()(lambda w: w.clone()[:2].zero_()),
    "read back": written_and_read_back,
}
CLEAN = {
    "columns": lambda w: (w[:, :2].zero_(), w.sum()),
    "the local shard": lambda w: (w.to_local()[:2].zero_(), w.sum()),
    "a slice that is only read": lambda w: (w[:2].sum(), w.mul_(2), w.sum()),
    "a clone": lambda w: (w[:2].clone().zero_(), w.sum()),
    "a slice that one rank uses": scaled_for_rank_zero,
    "beside another slice": scaled_beside_another_slice,
    "written back": written_back,
}


def on_a_weight(name):
    from torch.distributed.tensor import Shard, distribute_tensor

    def program():
        (LOST | CLEAN)[name](distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)]))

    mesh = dist.init_device_mesh("cpu", (2,))
    return report_of(program)


@pytest.mark.parametrize("name", [*LOST, *CLEAN])
def test_a_write_to_a_view_of_a_dtensor_is_lost_only_if_it_lands_in_an_unused_copy(name):
    assert_judged(on_ranks(on_a_weight, name)[0], ("lost-write",) if name in LOST else ())


def one_of_two_layers(api, rooted, by_rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    class Choice(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = nn.ModuleList(layers)

        def forward(self, x):
            return self.layers[dist.get_rank() if by_rank else 1](x)

    def program():
        shard = partial(fully_shard, mesh=dist.init_device_mesh("cpu", (2,)))
        if api == 1:
            shard = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
        model = Choice(shard(nn.Linear(4, 4)) for _ in range(2))
        model = shard(model) if rooted else model
        with torch.no_grad():
            # FSDP1 makes a check of its own, in training mode only.
            model.eval()(torch.ones(4))

    return report_of(program)


@pytest.mark.parametrize(("api", "rooted"), [(2, True), (2, False), (1, True)])
def test_ranks_must_run_the_same_sharded_modules(api, rooted):
    assert_judged(on_ranks(one_of_two_layers, api, rooted, False)[0], ())
    report, _ = on_ranks(one_of_two_layers, api, rooted, True)
    assert_judged(report, ("rank-mismatch",))
    assert "FSDP pairs different modules" in report.findings[0].message


def test_fsdp_still_launches_from_the_functions_that_we_know():
    for name, variable in sharded.FSDP_LAUNCHERS.items():
        assert variable in inspect.signature(hook(name)).parameters
