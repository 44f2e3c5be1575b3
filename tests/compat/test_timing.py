"""Canaries: what parity assumes of c10d's dispatcher ops and of Dynamo's counters."""

import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks
from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

import graphfence
from graphfence.compat import timing
from graphfence.compat.dispatch import tapping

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


def sum_launched_while_gloo_frees_a_tensor():
    """Gloo's thread holds the lock of its queue while it frees a tensor, which takes the GIL."""
    freeing, dropped, x = threading.Event(), torch.ones(1), torch.ones(1)
    weakref.finalize(dropped, lambda: (freeing.set(), time.sleep(0.2)))
    # Rank 1 is late, so that on rank 0 only Gloo's thread still has the tensor.
    time.sleep(0.1 * dist.get_rank())
    dist.all_reduce(dropped, async_op=True)
    del dropped
    freeing.wait()
    # A deadlock holds the GIL, so only a signal can end it.
    signal.alarm(60)
    with tapping(torch.ops.c10d.allreduce_.default, lambda kernel, *args: kernel(*args)):
        dist.all_reduce(x)
    signal.alarm(0)
    return x.item()


def test_a_tapped_launch_does_not_deadlock_with_the_threads_of_gloo():
    assert on_ranks(sum_launched_while_gloo_frees_a_tensor) == [2, 2]


def seen_by_parity_and_the_checker():
    x, seen = torch.ones(2), []
    with pytest.raises(graphfence.GraphfenceError) as raised, graphfence.checking():
        with timing.before_each_collective(lambda: seen.append("launch"), CPU):
            work = dist.all_reduce(x, async_op=True)
            x.sum()
            work.wait()
        work = dist.all_reduce(x, async_op=True)
        x.mean()
        work.wait()
    return seen, [finding["rule"] for finding in raised.value.findings]


def test_the_checker_sees_launches_during_the_block_and_after_it():
    assert on_ranks(seen_by_parity_and_the_checker) == [(["launch"], ["use-before-wait"] * 2)] * 2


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
