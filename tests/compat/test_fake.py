"""Canaries: fake ranks, and Inductor's modules run with no kernels."""

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor

from graphfence.compat.fake import fake_rank, unbuilt_kernels

ops = torch.ops._c10d_functional


def test_a_fake_rank_compiles_and_runs_terabytes_with_no_peers():
    @torch.compile(fullgraph=True)
    def program(x):
        return ops.wait_tensor(ops.all_gather_into_tensor(x.sin() @ x, 64, "0")).t() + 1

    with unbuilt_kernels(), fake_rank(5, 64):
        assert (dist.get_rank(), dist.get_world_size()) == (5, 64)
        result = program(torch.empty(2**20, 2**20))
    assert isinstance(result, FakeTensor) and result.shape == (2**20, 2**26)
    assert not dist.is_initialized()


def test_a_real_run_after_a_fake_one_has_real_kernels():
    def program(x):
        return x * 3 + 1

    with unbuilt_kernels(), fake_rank(0, 2):
        torch.compile(program)(torch.ones(4))
    assert torch.compile(program)(torch.ones(4)).tolist() == [4] * 4
