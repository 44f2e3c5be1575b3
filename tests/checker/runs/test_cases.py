"""Every program in tests/cases gets the verdict that its fault calls for."""

import pytest
import torch
from checker.runs.judging import CASES, HASTY, assert_case_judged, run_case
from rank_pool import on_ranks

from graphfence.checker.runs.job import check_program

RULES = {
    "inductor_wait_on_view": ("write-in-flight",),
    "inductor_graph_break": ("write-in-flight",),
    "bucket_reuse": ("write-in-flight",),
    "gather_input_overwritten": ("write-in-flight",),
    "side_worker_join": ("use-before-wait",),
    "compiled_no_wait": ("use-before-wait",),
    "input_freed_in_flight": ("free-in-flight",),
    "never_waited": ("never-waited",),
    "dtype_mismatch": ("rank-mismatch",),
    "early_eos": ("rank-mismatch", "deadlock"),
    "rank_specialised_graph": ("rank-mismatch", "deadlock"),
    "strided_broadcast": ("strided-buffer",),
    "trees_warmup": ("stream-race", "use-before-wait"),
    "wait_on_copy": ("use-before-wait",),
    "captured_early_read": ("use-before-wait",),
    "captured_graph_break": ("crosses-capture",),
    "bucket_from_side_stream": ("stream-race", "write-in-flight"),
    "freed_for_side_stream": ("stream-race",),
    "graph_frozen_rate": ("stale-graph",),
    "graph_pool_output_clobbered": ("stale-graph",),
    "graph_weight_rebound": ("stale-graph",),
    "graph_workspace_grown": ("stale-graph",),
    "kernel_escapes_capture": ("escapes-capture",),
    "batch_keeps_one_handle": ("never-waited", "use-before-wait"),
    "dtensor_slice_write": ("lost-write",),
    "forward_around_ddp": ("replica-drift",),
    "layerdrop_sharded": ("rank-mismatch", "deadlock"),
    "gather_list_aliased": ("overlapping-buffers",),
    "reduce_into_temporary": ("lost-result",),
    "custom_op_hidden_write": ("hidden-write",),
    "coalesced_mixed_ops": ("rank-mismatch",),
    "group_own_list": ("rank-mismatch",),
    "norm_grad_unsynced": ("replica-drift",),
    "thread_shares_group": ("unordered-launch",),
    "reduce_leftover": ("reduce-leftover",),
}
# These hang or crash their ranks, and so get ranks of their own.
FATAL = (
    *("early_eos", "rank_specialised_graph", "input_freed_in_flight", "captured_graph_break"),
    *("group_own_list", "batch_keeps_one_handle"),
)
# The ranks that a case needs, or that are enough for one that takes long.
RANKS = {"group_own_list": [4], "custom_op_hidden_write": [2], "bare_gloo_backend": []}
RANKS |= {"batch_keeps_one_handle": [2], "layerdrop_sharded": [2], "forward_around_ddp": [2]}


def rules_of(path):
    return RULES[path.stem.removesuffix("_bad")] if path.stem.endswith("_bad") else ()


def judged(path, ranks):
    if rules_of(path) and path.stem.startswith(FATAL):
        return check_program([str(path)], ranks, settings=HASTY)
    return on_ranks(run_case, path, ranks=ranks, device=path.parent.name)[0]


def cases():
    for path in sorted([*CASES.glob("cpu/*.py"), *CASES.glob("cuda/*.py")]):
        marks = [pytest.mark.gpu] * (path.parent.name == "cuda")
        for ranks in RANKS.get(path.stem.rpartition("_")[0], [2, 4]):
            yield pytest.param(
                path, ranks, id=f"{ranks}-{path.parent.name}/{path.stem}", marks=marks
            )


@pytest.mark.parametrize(("path", "ranks"), list(cases()))
def test_a_case_is_judged_right(path, ranks):
    if path.stem == "jit_wait_ok" and not hasattr(torch.jit, "wait"):
        pytest.skip("this PyTorch has no torch.jit.wait")
    assert_case_judged(judged(path, ranks), path, rules_of(path))


def test_a_back_end_with_no_group_gets_no_verdict():
    report = check_program([str(CASES / "cpu/bare_gloo_backend_bad.py")], 2)
    assert report.verdict == "incomplete"
    (unseen,) = report.coverage.unseen
    assert "ProcessGroupGloo.allreduce" in unseen and "bare_gloo_backend_bad.py:10" in unseen


def for_nccl(path, folder):
    source = path.read_text().replace("range(50)", "range(3)").replace('"cpu"', '"cuda"')
    start = 'torch.set_default_device("cuda"); dist.init_process_group("nccl")'
    moved = folder / "cuda" / path.name
    moved.parent.mkdir()
    moved.write_text(source.replace('dist.init_process_group("gloo")', start))
    return moved


# NCCL refuses a strided buffer, and threads that share a stream run in the order of their calls.
# Its futures are done once the work is enqueued, so a callback orders no stream.
# The others are about Gloo itself, or have a kernel for the CPU alone.
NOT_ON_NCCL = (
    *("strided_broadcast_bad", "side_worker_join_bad", "reduce_leftover_bad", "bare_gloo_backend"),
    *("group_own_list", "custom_op_hidden_write", "asyncio_future", "batch_keeps_one_handle_bad"),
)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [path.stem for path in sorted(CASES.glob("cpu/*.py")) if not path.stem.startswith(NOT_ON_NCCL)],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_case_for_gloo_gets_the_same_verdict_on_nccl(name, ranks, tmp_path):
    path = for_nccl(CASES / "cpu" / f"{name}.py", tmp_path)
    report = judged(path, ranks)
    assert_case_judged(report, path, rules_of(path))
    if name.startswith("inductor") and report.findings:
        assert "the source is correct" in report.findings[0].help
