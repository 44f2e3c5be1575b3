"""`strided-buffer` is reported exactly where Gloo gets a view wrong."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import report_of
from rank_pool import on_ranks

# Each takes a maker of tensors for its inputs and one for its outputs, and returns the outputs.
COLLECTIVES = {
    "all_reduce": lambda i, o: dist.all_reduce(y := o(4)) or [y],
    "coalesced": lambda i, o: dist.group.WORLD.allreduce_coalesced(y := [o(4)]).wait() and y,
    "broadcast": lambda i, o: dist.broadcast(y := o(4), 0) or [y],
    "all_gather": lambda i, o: dist.all_gather(y := [o(4), o(4)], i(4)) or y,
    "all_gather_into_tensor": lambda i, o: dist.all_gather_into_tensor(y := o(8), i(4)) or [y],
    "reduce_scatter": lambda i, o: dist.reduce_scatter(y := o(4), [i(4), i(4)]) or [y],
    "reduce_scatter_tensor": lambda i, o: dist.reduce_scatter_tensor(y := o(4), i(8)) or [y],
    "gather": lambda i, o: dist.gather(i(4), y := on_root(o(4), o(4))) or y or [],
    "scatter": lambda i, o: dist.scatter(y := o(4), on_root(i(4), i(4))) or [y],
    "all_to_all_single": lambda i, o: dist.all_to_all_single(y := o(4), i(4)) or [y],
}
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "with gaps": lambda x: torch.cat([x, -x], dim=1)[:, :4],
}


def on_root(*tensors):
    return None if dist.get_rank() else list(tensors)


def results(name, inputs, outputs):
    def maker(view):
        return lambda rows: VIEWS[view](torch.randn(rows, 4))

    torch.manual_seed(dist.get_rank())
    try:
        return [y.tolist() for y in COLLECTIVES[name](maker(inputs), maker(outputs))]
    except (RuntimeError, ValueError):
        return "refused"


def outcomes(name):
    expected, found = results(name, "contiguous", "contiguous"), {}
    for views in product(VIEWS, VIEWS):
        got = []
        report = report_of(lambda got=got, views=views: got.append(results(name, *views)))
        if got != ["refused"]:
            found[views] = got != [expected], {finding.rule for finding in report.findings}
    return found


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_view_is_reported_if_and_only_if_the_result_is_wrong(name):
    first, second = on_ranks(outcomes, name)
    for views, (wrong, rules) in first.items():
        assert rules == ({"strided-buffer"} if wrong or second[views][0] else set()), views
