"""Inductor's final program: its kernels, its reuse of buffers, and the lines behind them."""

import re
import runpy

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import CASES, assert_judged, finds, report_of
from rank_pool import on_ranks
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

ops = torch.ops._c10d_functional


@finds("use-before-wait")
def test_a_fused_kernel_is_blamed_on_the_line_that_reads_the_buffer():
    @torch.compile(fullgraph=True)
    def step(x, y):
        a = y.sin()
        b = x.cos()  # fault
        c = a * b
        return c + 1

    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    step(x, torch.ones(8))
    work.wait()


@finds("write-in-flight")
def test_a_compiled_update_of_an_input_in_flight_is_found():
    @torch.compile(fullgraph=True)
    def update(x):
        x.add_(1)  # fault

    x = torch.ones(8)
    work = dist.all_gather_into_tensor(torch.empty(16), x, async_op=True)
    update(x)
    work.wait()


@finds()
def test_a_kernel_that_is_given_a_whole_bucket_touches_only_its_slice():
    @torch.compile(fullgraph=True)
    def second_half(bucket):
        return bucket[8:].sum()

    bucket = torch.ones(16)
    work = dist.all_reduce(bucket[:8], async_op=True)
    second_half(bucket)
    work.wait()


@finds()
def test_a_kernel_may_write_the_other_slice_too():
    @torch.compile(fullgraph=True)
    def fill_second_half(bucket, x):
        bucket[8:].copy_(x + 1)

    bucket = torch.ones(16)
    work = dist.all_reduce(bucket[:8], async_op=True)
    fill_second_half(bucket, torch.ones(8))
    work.wait()


@finds("use-before-wait")
def test_the_compiled_backward_is_checked_and_has_its_forward_lines():
    @torch.compile(fullgraph=True)
    def forward(x, scale):
        y = x * scale  # fault
        return y.sum()

    scale = torch.ones(8)
    loss = forward(torch.ones(8, requires_grad=True), scale)
    work = dist.group.WORLD.allreduce([scale.detach().data])
    loss.backward()
    work.wait()


@finds("use-before-wait")
def test_a_branch_of_a_cond_has_its_lines():
    def doubled(x):
        return x * 2  # fault

    @torch.compile(fullgraph=True)
    def step(flag, x):
        return torch.cond(flag, doubled, torch.sin, (x,))

    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    step(torch.tensor(True), x)
    work.wait()


@finds("use-before-wait")
def test_dynamic_shapes_and_a_wait_on_a_copy():
    @torch.compile(fullgraph=True, dynamic=True)
    def step(x, group):
        total = ops.all_reduce(x + 1, "sum", group)
        return ops.wait_tensor(total.t().contiguous())  # fault

    for rows in (3, 5):
        step(torch.ones(rows, 4), dist.group.WORLD.group_name)
    dist.barrier()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_backends_have_their_lines_too(backend):
    report, line = on_ranks(read_early_with, backend)[0]
    assert_judged(report, ("use-before-wait",), __file__, [line])


def read_early_with(backend):
    def step(x):
        y = torch.ones(8) + 1
        return y * x

    def program():
        x = torch.ones(8)
        work = dist.all_reduce(x, async_op=True)
        torch.compile(step, backend=backend, fullgraph=True)(x)
        work.wait()

    return report_of(program), step.__code__.co_firstlineno + 2


@finds()
def test_what_the_taps_patch_still_compiles_as_one_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x, sizes, scale):
        parts = x.data.split(sizes.tolist())
        dist.all_reduce(x)
        return parts[0].sum() * float(scale)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        step(torch.ones(4), torch.tensor([1, 3]), torch.tensor(2.0))


def run_moved(folder, blank_lines):
    source = (CASES / "cpu/compiled_no_wait_bad.py").read_text()
    body = [line for line in source.splitlines() if "_process_group" not in line]
    path = folder / f"rank{dist.get_rank()}.py"
    path.write_text("\n" * blank_lines + "\n".join(body))
    counters.clear()
    report = report_of(lambda: runpy.run_path(str(path)))
    fault = next(n for n, line in enumerate(body, 1 + blank_lines) if "# fault" in line)
    return report, fault, counters["inductor"]["fxgraph_cache_hit"]


def test_a_cache_hit_has_the_same_finding_and_never_the_lines_of_an_older_source(tmp_path):
    for blank_lines, expected_hits in ((0, 0), (0, 1), (3, 0)):
        report, fault, hits = on_ranks(run_moved, tmp_path, blank_lines)[0]
        assert hits == expected_hits
        assert report.coverage.kernels == 10
        for finding in report.findings:
            assert [site.location.line for site in finding.sites] == [fault - 1, fault]
        assert {finding.rule for finding in report.findings} == {"use-before-wait"}


def compile_then_check():
    def program():
        work = dist.all_reduce(x, async_op=True)
        step(x)
        work.wait()

    x, step = torch.ones(8), torch.compile(lambda x: x * 2 + 1)
    step(x)
    return report_of(program)


def test_a_function_that_was_compiled_before_the_block_is_checked():
    report, _ = on_ranks(compile_then_check)
    assert_judged(report, ("use-before-wait",))
    assert report.coverage.kernels == 2


def code_checked_and_unchecked():
    def step(x, w):
        total = ops.all_reduce(x * 2, "sum", dist.group.WORLD.group_name)
        return (ops.wait_tensor(total) @ w).softmax(-1).square().sum()

    def train():
        x, w = torch.ones(4, 8), torch.ones(8, 8, requires_grad=True)
        _, modules = run_and_get_code(lambda: torch.compile(step)(x, w).backward())
        code.append([re.sub(r"# AOT ID: .*", "", module) for module in modules])

    code = []
    report = report_of(train)
    train()
    return report, *code


def test_checking_does_not_change_the_generated_code():
    for report, checked, unchecked in on_ranks(code_checked_and_unchecked):
        assert report.coverage.compiled_graphs == 4
        assert len(checked) == 2 and checked == unchecked
