"""A finding leads to its fault: through libraries, compiled functions and backward passes."""

import sysconfig

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import report_of
from rank_pool import DEVICES, on_ranks

from graphfence.checker.report.fields import json_fields
from graphfence.checker.report.text import render_text

LIBRARY = """\
def two_faults(x, y):
    work = dist.all_reduce(x, async_op=True)
    x.sum()
    work.wait()
    work = dist.all_reduce(y, async_op=True)
    y.mean()
    work.wait()

def start(x):
    return dist.all_reduce(x, async_op=True)

def finish(work):
    work.wait()
"""
FILE = f"{sysconfig.get_path('purelib')}/somelib/engine.py"
library = {"dist": dist}
exec(compile(LIBRARY, FILE, "exec"), library)


def checked(name, *arguments):
    report = report_of(lambda: globals()[name](*arguments))
    return json_fields(report)["findings"], render_text(report)


def findings_of(program, *arguments, device="cpu"):
    return on_ranks(checked, program.__name__, *arguments, device=device)[0]


def line_in(function, offset):
    return function.__code__.co_firstlineno + offset


def own_frames(site):
    return [
        (frame["function"], frame["line"]) for frame in site["stack"] if frame["file"] == __file__
    ]


def step():
    library["two_faults"](torch.ones(8), torch.ones(8))


def train():
    step()
    library["two_faults"](torch.ones(8), torch.ones(8))


def test_a_librarys_faults_are_told_apart_by_its_frames_and_not_by_their_callers():
    findings, text = findings_of(train)
    reads = [finding["sites"][1] for finding in findings]
    assert [(read["op"], read["stack"][0]) for read in reads] == [
        ("sum", {"file": FILE, "line": 3, "function": "two_faults"}),
        ("mean", {"file": FILE, "line": 6, "function": "two_faults"}),
    ]
    assert (reads[0]["file"], reads[0]["line"]) == (__file__, line_in(step, 1))
    assert own_frames(reads[0])[:2] == [("step", line_in(step, 1)), ("train", line_in(train, 1))]
    assert [finding["count"] for finding in findings] == [4, 4]
    assert len({finding["fingerprint"] for finding in findings}) == 2
    assert "inside somelib" in findings[0]["help"] and "wait" not in findings[0]["help"]
    assert "somelib/engine.py:3" in text


def one_caller_silenced():
    library["two_faults"](torch.ones(8), torch.ones(8))  # graphfence: ignore[use-before-wait]
    step()


def test_a_comment_silences_a_librarys_fault_for_its_own_line_only():
    findings, _ = findings_of(one_caller_silenced)
    assert [finding["sites"][1]["line"] for finding in findings] == [line_in(step, 1)] * 2


def reads_a_gradient_early():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3))
    model(torch.ones(4)).sum().backward()
    model.lazy = torch.nn.LazyLinear(2)
    torch.vmap(lambda row: setattr(model, "leaked", row) or row)(torch.ones(2, 2))
    work = library["start"](model[1].weight.grad)
    model[1].weight.grad.norm()
    library["finish"](work)


def test_a_tensor_is_named_by_its_parameter_and_the_user_is_not_told_to_move_a_librarys_wait():
    (finding,), _ = findings_of(reads_a_gradient_early)
    assert finding["message"].endswith("owns Sequential.1.weight.grad (float32[3, 4])")
    assert finding["help"].startswith("somelib waits for this collective in the call at")
    assert finding["help"].endswith(
        f":{line_in(reads_a_gradient_early, 7)}: move your read after that call"
    )


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context, x, pending):
        context.pending = pending
        return x.clone()

    @staticmethod
    def backward(context, grad):
        grad = grad.clone()
        context.pending.append(dist.all_reduce(grad, async_op=True))
        return grad, None


def residual(device):
    pending, hidden = [], torch.ones(8, requires_grad=True, device=device) * 2
    hidden.register_hook(lambda _: pending.pop().wait() and None)
    branch = Reduce.apply(hidden, pending)
    (branch * 3 + hidden).sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_autograds_own_op_is_named_with_its_node_and_the_forward_line(device):
    (finding,), text = findings_of(residual, device, device=device)
    launch, access = finding["sites"][:2]
    assert (access["op"].rstrip("_"), access["node"]) == ("add", "ReduceBackward")
    assert (access["line"], access["forward"]["line"]) == (
        line_in(residual, 4),
        line_in(residual, 3),
    )
    assert [function for function, _ in own_frames(launch)[:2]] == ["backward", "residual"]
    assert "branch = Reduce.apply(hidden, pending)    (made ReduceBackward)" in text


def scaled(x):
    return x * 2


def block(x):
    return scaled(x) + 1


def compiled(backend):
    x, function = torch.ones(8), torch.compile(block, backend=backend)
    work = dist.all_reduce(x, async_op=True)
    function(x)
    work.wait()


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_stack_goes_through_a_compiled_function_and_out_to_its_caller(backend):
    (finding,), _ = findings_of(compiled, backend)
    assert own_frames(finding["sites"][1])[:3] == [
        ("scaled", line_in(scaled, 1)),
        ("block", line_in(block, 1)),
        ("compiled", line_in(compiled, 3)),
    ]
