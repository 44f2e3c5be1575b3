"""Users' own Triton kernels. Without a GPU they run in Triton's interpreter."""

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from checker.runs.judging import assert_judged, report_of
from rank_pool import DEVICES, on_ranks

from graphfence.checker.tracing.kernels.triton_source import defined_in


@triton.jit
def put(where, values):
    tl.store(where, values)


@triton.jit
def double(source, target, N: tl.constexpr):
    offsets = tl.arange(0, N)
    put(target + offsets, tl.load(source + offsets) * 2)


def doubled(source, target):
    double[(1,)](source, target, 64)


def launch_beside_a_gather(device, role, compiled):
    def program():
        shard, other, whole = (torch.ones(size, device=device) for size in (64, 64, 128))
        work = dist.all_gather_into_tensor(whole, shard, async_op=True)
        launch = torch.compile(doubled) if compiled else doubled
        launch(*((shard, other) if role == "source" else (other, shard)))
        work.wait()

    return report_of(program, device=device)


@pytest.mark.parametrize(("role", "rules"), [("source", ()), ("target", ("write-in-flight",))])
@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_may_read_an_input_in_flight_and_not_write_it(device, role, rules):
    report, _ = on_ranks(launch_beside_a_gather, device, role, False, device=device)
    assert_judged(report, rules)
    assert report.coverage.kernels == 2
    assert "hand-written Triton kernel" in report.coverage.trusted[0]


@pytest.mark.gpu
@pytest.mark.parametrize(("role", "rules"), [("source", ()), ("target", ("write-in-flight",))])
def test_the_same_holds_for_inductors_copy_of_it(role, rules):
    report, _ = on_ranks(launch_beside_a_gather, "cuda", role, True, device="cuda")
    assert_judged(report, rules)
    assert report.coverage.compiled_graphs == 2


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("tl.store(b + i, tl.load(a + i))", "b"),
        ("tl.store(b + tl.load(a), 0)", "b"),
        ("p = a\n    p = b + 1\n    tl.store(p, 0)", "b"),
        ("p = a\n    if c:\n        p = b\n    tl.store(p, 0)", "ab"),
        ("p = a\n    for _ in range(2):\n        tl.store(p, 0)\n        p = b", "ab"),
        ("tl.atomic_add(a, tl.load(b).to(c.dtype.element_ty))", "a"),
        ("tl.store(tl.make_block_ptr(c, shape=(4,)), tl.load(a))", "c"),
        ("a.store([0], b.load([0]))", "a"),
        ("helper(values=tl.load(a), where=b)", "b"),
    ],
)
def test_written_pointers_are_followed_through_the_source(body, written):
    helper = "def helper(where, values):\n    tl.store(where, values)\n"
    kernel = defined_in(f"{helper}def kernel(a, b, c):\n    {body}\n")["kernel"]
    assert kernel.written == set(written)
