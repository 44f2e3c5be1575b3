"""No two of Gloo's threads may finish collectives at once if one of them has a long name."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks

from graphfence.compat import timing
from graphfence.compat.dispatch import tapping
from graphfence.compat.gloo import all_gather_singly
from graphfence.inference.runtime.job import joined
from graphfence.inference.runtime.options import resolve_options

CPU = torch.device("cpu")
ops = torch.ops._c10d_functional


def worker_threads():
    found = set()
    for task in Path("/proc/self/task").iterdir():
        # A thread of an earlier test may be ending.
        with suppress(OSError):
            if (task / "comm").read_text().strip() == "pt_gloo_runloop":
                found.add(task.name)
    return found


def new_threads_of_our_group_and_of_a_later_one():
    before = worker_threads()
    with joined(resolve_options("eager", "cpu")) as place:
        assert place.group.stack(torch.tensor(place.group.rank)).tolist() == [0, 1]
        ours = worker_threads() - before
    later = dist.new_group(backend="gloo")
    threads = later._get_backend(CPU).options._threads
    dist.destroy_process_group(later)
    return len(ours), threads


def test_only_the_runtime_s_own_group_has_a_single_thread():
    assert on_ranks(new_threads_of_our_group_and_of_a_later_one) == [(1, 2)] * 2


def gathered_under_parity(count):
    inputs = [torch.full((size + 1, 2), dist.get_rank()) for size in range(count)]
    calls = Counter()

    def counted(kernel, *args):
        calls["coalesced"] += 1
        return kernel(*args)

    with (
        timing.before_each_collective(lambda: calls.update(["action"]), CPU),
        tapping(torch.ops.c10d.allgather_into_tensor_coalesced_.default, counted),
    ):
        if count == 1:
            outputs = [ops.all_gather_into_tensor(inputs[0], 2, "0")]
        else:
            outputs = ops.all_gather_into_tensor_coalesced(inputs, 2, "0")
        return [ops.wait_tensor(output).tolist() for output in outputs], dict(calls)


@pytest.mark.parametrize("count", [1, 3])
def test_parity_gathers_without_the_collective_that_has_a_long_name(count):
    expected = [[[0, 0]] * rows + [[1, 1]] * rows for rows in range(1, count + 1)]
    assert on_ranks(gathered_under_parity, count) == [(expected, {"action": 1})] * 2


def error_of_a_gather_under_parity():
    # A group of its own, because a later barrier soon after a failure may fail on only one rank.
    group, unsupported = dist.new_group(backend="gloo"), torch.ones(2).to(torch.float8_e4m3fn)
    with timing.before_each_collective(lambda: None, CPU), pytest.raises(RuntimeError) as raised:
        ops.wait_tensor(ops.all_gather_into_tensor(unsupported, 2, group.group_name))
    dist.destroy_process_group(group)
    return str(raised.value)


def test_a_gather_that_fails_under_parity_still_raises():
    assert on_ranks(error_of_a_gather_under_parity) == ["Invalid scalar type"] * 2


@pytest.mark.parametrize("count", [1, 3])
def test_a_gather_that_fails_before_its_handle_is_made_still_raises(count):
    gathering, idle = (dist.ProcessGroupGloo(dist.HashStore(), 0, 1) for _ in range(2))

    def finished_gather(output, input):
        work = gathering._allgather_base(output, input)
        with suppress(RuntimeError):
            work.wait()
        return work

    # A barrier knows nothing of collectives that have ended, just as one of another group.
    backend = SimpleNamespace(_allgather_base=finished_gather, barrier=idle.barrier)
    inputs = [torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2), torch.ones(2)][:count]
    outputs = [torch.empty_like(each) for each in inputs]
    with pytest.raises(RuntimeError, match="Invalid scalar type"):
        dist.Work.unbox(all_gather_singly(backend, outputs=outputs, inputs=inputs)).wait()
