"""What the backend generates, logs and caches. One process, on the fake process group."""

import inspect
import re

import fenced_programs as programs
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.fixture(autouse=True)
def fake_group():
    dist.init_process_group("fake", rank=0, world_size=programs.WORLD, store=FakeStore())
    yield
    torch.compiler.reset()
    dist.destroy_process_group()


def generated(program, backend="graphfence", grad=False, **settings):
    """The generated modules, without their comments and the numbers of their graphs."""
    x, w = (torch.ones(programs.SIZE, programs.SIZE, requires_grad=grad) for _ in range(2))

    def run():
        result = torch.compile(program, backend=backend, **settings)(x, w)
        if grad:
            result.backward(result)

    return [re.sub(r"#.*", "", code) for code in run_and_get_code(run)[1]]


def repairs(caplog):
    return [record.message for record in caplog.records if record.name == "graphfence.backend"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_program_that_needs_no_repair_gets_stock_code(dynamic, caplog):
    stock = generated(programs.already_fenced, "inductor", dynamic=dynamic)
    assert "wait_tensor" in stock[0]
    assert generated(programs.already_fenced, dynamic=dynamic) == stock
    assert repairs(caplog) == []


def test_a_training_step_that_needs_no_repair_gets_stock_code():
    def program(x, w):
        return programs.wait(programs.gather(x @ w)) @ w

    stock = generated(program, "inductor", grad=True)
    assert len(stock) == 2 and "reduce_scatter_tensor" in stock[1]
    assert generated(program, grad=True) == stock


def test_a_scaled_sum_with_a_product_keeps_its_scale():
    def program(a, x, w):
        return torch.add(a, x @ w, alpha=3), (w @ x).add(other=a, alpha=-2), a.add(1, alpha=2)

    inputs = torch.arange(48.0).view(3, 4, 4).clone().unbind()
    found = torch.compile(program, backend="graphfence")(*inputs)
    torch.testing.assert_close(found, program(*inputs))


def test_independent_work_still_overlaps_a_repaired_collective():
    [code] = generated(programs.wait_on_view)
    calls = re.findall(r"\.(mm|all_gather_into_tensor|wait_tensor)(?:.default)?\(", code)
    assert calls == ["mm", "all_gather_into_tensor", "mm", "mm", "wait_tensor", "mm"]


def test_a_cache_hit_is_repaired_and_logged_with_its_line(caplog):
    first = generated(programs.wait_on_view)
    counters.clear()
    caplog.clear()
    assert generated(programs.wait_on_view) == first
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    lines, start = inspect.getsourcelines(programs.wait_on_view)
    assert repairs(caplog) == [
        "graphfence: repaired: all_gather_into_tensor was waited for only through a view: "
        f"{programs.__file__}:{start + 1}  {lines[1].strip()}"
    ]


def test_stock_inductor_and_the_backend_do_not_share_cache_entries():
    program = programs.one_input_of_two_collectives
    assert generated(program, "inductor") != generated(program)


def test_a_wait_is_not_moved_into_a_region_without_gradients():
    def program(x, w):
        summed = programs.total(x @ w)
        with torch.no_grad():
            scale = summed @ w
        return summed @ scale

    assert "all_reduce" in generated(program, grad=True)[1]


class CountsGraphs(CustomGraphPass):
    graphs = 0

    def __call__(self, graph):
        CountsGraphs.graphs += 1

    def uuid(self):
        return None


def test_the_users_own_pass_runs_too():
    options = {"post_grad_custom_post_pass": CountsGraphs()}
    program = programs.one_input_of_two_collectives
    assert generated(program, options=options) == generated(program)
    assert CountsGraphs.graphs == 1


@pytest.mark.parametrize("settings", [{"mode": "fastest"}, {"options": {"fastest": True}}])
def test_an_unknown_mode_or_option_is_refused(settings):
    with pytest.raises(Exception, match="fastest"):
        generated(programs.already_fenced, **settings)


def test_turning_the_passes_off_is_said(caplog):
    generated(programs.already_fenced, options={"use_post_grad_passes": False})
    assert "not fenced" in repairs(caplog)[0]


@pytest.mark.skipif(not hasattr(programs.ops, "isend"), reason="no functional sends")
def test_a_send_with_no_wait_is_named_and_left_alone(caplog):
    [code] = generated(lambda x, w: programs.ops.isend(x @ w, 1, 0, programs.GROUP))
    assert "wait_tensor" not in code
    assert "isend" in repairs(caplog)[0]
