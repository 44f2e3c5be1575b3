"""Canaries: what parity assumes of c10d's dispatcher ops and of Dynamo's counters."""

import time

import torch
import torch.distributed as dist
from rank_pool import on_ranks
from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

from graphfence.compat import timing

CPU = torch.device("cpu")
ops = torch.ops._c10d_functional


def launches_seen():
    x, both, seen = torch.ones(2), torch.ones(4), []
    spellings = [
        lambda: dist.all_reduce(x),
        lambda: dist.broadcast(x, 0),
        lambda: dist.all_gather(list(both.chunk(2)), x),
        lambda: dist.all_to_all_single(x.clone(), x),
        lambda: ops.wait_tensor(ops.all_reduce(x, "sum", "0")),
        lambda: ops.wait_tensor(ops.all_gather_into_tensor(x, 2, "0")),
        lambda: ops.wait_tensor(ops.reduce_scatter_tensor(both, "sum", 2, "0")),
    ]
    for number, launch in enumerate(spellings):
        with timing.before_each_collective(lambda n=number: seen.append(n), CPU):
            launch()
    dist.all_reduce(x)
    return seen


def test_every_spelling_of_a_launch_is_seen_once_until_the_block_ends():
    assert on_ranks(launches_seen) == [list(range(7))] * 2


def sums_read_with_no_wait():
    x = torch.ones(1)
    with timing.OneAtATime(CPU):
        time.sleep(0.05 * dist.get_rank())
        dist.all_reduce(x, async_op=True)
        first = x.item()
        time.sleep(0.05 * dist.get_rank())
        return first, ops.all_reduce(x, "sum", "0").item()


def test_one_at_a_time_finishes_a_collective_at_its_launch():
    assert on_ranks(sums_read_with_no_wait) == [(2, 4)] * 2


def test_a_capture_that_trees_skip_is_counted():
    stock = torch.cuda.CUDAGraph.replay
    with timing.watching_cuda_graphs() as activity:
        log_cudagraph_skip_and_bump_counter("skipping cudagraphs")
    assert (activity.skips, torch.cuda.CUDAGraph.replay) == (1, stock)
    assert callable(torch.cuda._sleep)
