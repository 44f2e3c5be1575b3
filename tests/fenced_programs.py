"""Programs of collectives, and an oracle for them: eager, with every collective waited at once."""

import time
from contextlib import nullcontext
from itertools import cycle

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphfence

ops = torch.ops._c10d_functional
wait = ops.wait_tensor
GROUP, WORLD, SIZE = "0", 2, 16


class Synchronous(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "_c10d_functional":
            for tensor in tree_leaves(result):
                wait(tensor)
        return result


def wrong_calls(program, calls, device="cpu", checked_calls=4, **settings):
    """How many compiled calls differ from the oracle, in their results or in their inputs.

    The first run under the checker, which raises unless they are clean.
    """
    compiled = torch.compile(program, **{"backend": "graphfence", **settings})
    seeded = torch.Generator().manual_seed(dist.get_rank())
    # Small integers keep float64 exact, so any difference is a fault.
    inputs = torch.randint(-1, 2, (5, 2, SIZE, SIZE), generator=seeded).to(device, torch.double)

    def run(function, call):
        # A late peer keeps the other rank's collectives in flight.
        if call % WORLD == dist.get_rank():
            time.sleep(0.002)
        x, w = (each.clone() for each in inputs[call % len(inputs)])
        torch.compiler.cudagraph_mark_step_begin()
        return [tensor.clone() for tensor in tree_leaves((function(x, w), x, w))]

    with Synchronous():
        expected = [run(program, call) for call in range(len(inputs))]
    with graphfence.checking() if checked_calls else nullcontext():
        actual = [run(compiled, call) for call in range(checked_calls)]
    actual += [run(compiled, call) for call in range(checked_calls, calls)]
    return sum(not all(map(torch.equal, *pair)) for pair in zip(cycle(expected), actual))


def gather(tensor):
    return ops.all_gather_into_tensor(tensor, WORLD, GROUP)


def total(tensor):
    return ops.all_reduce(tensor, "sum", GROUP)


def wait_on_view(x, w):
    gathered = ops.all_gather_into_tensor(x @ w, WORLD, GROUP)
    other = (x @ w.t()) @ w
    return other @ wait(gathered.view(SIZE, -1))


def wait_after_graph_break(x, w):
    gathered = gather(x @ w)
    other = (x @ w.t()) @ w
    torch._dynamo.graph_break()
    return other @ wait(gathered).view(SIZE, -1)


def no_wait(x, w):
    return torch.relu(total(x @ w)) + 1


def wait_on_copy(x, w):
    summed = wait(total(x @ w).t().contiguous())
    return wait(total(summed + 1))


def caller_waits(x, w):
    return gather(x @ w), (x @ w.t()) @ w


def one_input_of_two_collectives(x, w):
    shared = x @ w
    gathered, summed = gather(shared), total(shared)
    return wait(gathered) @ wait(summed)


def reduces_a_waited_input(x, w):
    return wait(total(wait(x))) @ w


def mutates_the_gathered_input(x, w):
    gathered = gather(x)
    x.copy_(x @ w)
    return gathered


def every_collective(x, w):
    halves = [SIZE // WORLD] * WORLD
    pair = [x @ w, w @ x]
    return [
        each @ w
        for each in (
            ops.broadcast(x @ x, 1, GROUP),
            ops.reduce_scatter_tensor(w @ w, "sum", WORLD, GROUP),
            ops.all_to_all_single(x.t() @ w, halves, halves, GROUP),
            *ops.all_gather_into_tensor_coalesced(pair, WORLD, GROUP),
            *ops.all_reduce_coalesced(pair, "sum", GROUP),
        )
    ]


def half_of_a_coalesced_result(x, w):
    first, _ = ops.all_gather_into_tensor_coalesced([x @ w, w @ x], WORLD, GROUP)
    return wait(first) @ ((x @ w.t()) @ w)


def in_place_forms(x, w):
    first, second, third = x @ w, w @ x, x @ x
    gathered, scattered = x.new_empty(WORLD * SIZE, SIZE), x.new_empty(SIZE // WORLD, SIZE)
    early_view = first.t()
    ops.all_reduce_(first, "sum", GROUP)
    pair = ops.all_reduce_coalesced_([second, third], "sum", GROUP)
    ops.all_gather_into_tensor_out(w @ w, WORLD, GROUP, out=gathered)
    ops.reduce_scatter_tensor_out(w.t() @ w, "sum", WORLD, GROUP, out=scattered)
    ops.broadcast_(x, 0, GROUP)
    return early_view @ wait(pair[0]), wait(gathered) @ third, scattered @ x


def host_work_in_flight(x, w):
    summed = total(x @ w)
    detour = ((w @ x).cpu() + 1).to(x.device) @ w
    return detour @ wait(summed)


def already_fenced(x, w):
    gathered = gather(x @ w)
    other = (x @ w.t()) @ w
    pair = ops.all_reduce_coalesced([other @ wait(gathered).view(SIZE, -1), other], "sum", GROUP)
    return [wait(each) for each in pair]


NEED_REPAIR = (
    wait_on_view,
    wait_after_graph_break,
    no_wait,
    wait_on_copy,
    caller_waits,
    one_input_of_two_collectives,
    reduces_a_waited_input,
    mutates_the_gathered_input,
    every_collective,
    half_of_a_coalesced_result,
    in_place_forms,
)
