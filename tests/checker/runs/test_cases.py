"""Every program in tests/cases gets the verdict that its fault calls for."""

import pytest
from checker.runs.judging import CASES, assert_case_judged, run_case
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
}
# These hang or crash their ranks, and so get ranks of their own.
FATAL = ("early_eos", "rank_specialised_graph", "input_freed_in_flight", "captured_graph_break")


def rules_of(path):
    return RULES[path.stem.removesuffix("_bad")] if path.stem.endswith("_bad") else ()


def judged(path, ranks):
    if rules_of(path) and path.stem.startswith(FATAL):
        return check_program([str(path)], ranks)
    return on_ranks(run_case, path, ranks=ranks, device=path.parent.name)[0]


def cases():
    for path in sorted(CASES.glob("*/*.py")):
        marks = [pytest.mark.gpu] * (path.parent.name == "cuda")
        yield pytest.param(path, id=f"{path.parent.name}/{path.stem}", marks=marks)


@pytest.mark.parametrize("path", list(cases()))
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_case_is_judged_right(path, ranks):
    assert_case_judged(judged(path, ranks), path, rules_of(path))


def for_nccl(path, folder):
    source = path.read_text().replace("range(50)", "range(3)").replace('"cpu"', '"cuda"')
    start = 'torch.set_default_device("cuda"); dist.init_process_group("nccl")'
    moved = folder / "cuda" / path.name
    moved.parent.mkdir()
    moved.write_text(source.replace('dist.init_process_group("gloo")', start))
    return moved


# NCCL refuses a strided buffer, and threads that share a stream run in the order of their calls.
NOT_ON_NCCL = ("strided_broadcast_bad", "side_worker_join_bad")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [path.stem for path in sorted(CASES.glob("cpu/*.py")) if path.stem not in NOT_ON_NCCL]
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_case_for_gloo_gets_the_same_verdict_on_nccl(name, ranks, tmp_path):
    path = for_nccl(CASES / "cpu" / f"{name}.py", tmp_path)
    report = judged(path, ranks)
    assert_case_judged(report, path, rules_of(path))
    if name.startswith("inductor") and report.findings:
        assert "the source is correct" in report.findings[0].help
