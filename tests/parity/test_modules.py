"""`assert_parity`. Where the compiler is beside the point, a quick backend with a planted fault."""

from dataclasses import dataclass

import fenced_programs as programs
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from rank_pool import DEVICES, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from graphfence import InputError, assert_parity


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 8))


def failure(*args, **kwargs):
    try:
        assert_parity(*args, **kwargs)
    except AssertionError as error:
        return str(error)
    return None


def swapping(old, new):
    def backend(module, _):
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new
        module.recompile()
        return module

    return backend


def stale(module, _):
    results = []

    def run(*args):
        results.append(module(*args))
        return results[min(len(results), 2) - 1]

    return run


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(8, 4))
        self.position = torch.zeros(1, dtype=torch.long)

    def forward(self, x):
        self.keys.index_copy_(0, self.position, torch.tanh(x))
        self.position = self.position + 1
        return x * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_miscompiled_layer_is_named(dtype):
    module, x = mlp().to(dtype), torch.randn(4, 8, dtype=dtype)
    assert failure(module, x, backend="eager") is None
    message = failure(module, x, backend=swapping(torch.tanh, torch.sigmoid))
    assert "wrong modes: compile; rank counts: 1; calls: warm-up, record, replay" in message
    assert "it repeats; first divergence: 1\n" in message
    assert "not run: no CUDA" in message


@pytest.mark.parametrize("inputs", [torch.ones(4, 8), lambda call: torch.full((4, 8), call / 2)])
def test_a_stale_result_is_blamed_on_the_replays(inputs):
    assert "calls: replay\n" in failure(mlp(), inputs, backend=stale)


def test_token_ids_and_keywords_are_varied():
    inputs = {"input": torch.arange(6)[None]}
    assert "calls: replay\n" in failure(nn.Embedding(6, 4), inputs, backend=stale)


def test_state_is_compared_and_then_restored():
    cache, x = Cache(), torch.randn(1, 4)
    random_state = torch.get_rng_state()
    assert failure(cache, x, backend="eager") is None
    assert "keys is off" in failure(cache, x, backend=swapping(torch.tanh, torch.sigmoid))
    assert not cache.keys.any() and cache.position == 0
    assert torch.equal(torch.get_rng_state(), random_state)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.sums = 0, {"tanh": [torch.zeros(4)]}
        self.register_buffer("last", None)
        self.register_buffer("unwritten", torch.full((2,), torch.nan))

    def forward(self, x):
        before = 0 if self.last is None else self.last
        self.calls, self.last = self.calls + 1, x + before
        self.sums["tanh"][0].add_(torch.tanh(x))
        return self.last * self.calls


def test_state_in_python_objects_of_a_module_that_a_function_names_is_covered():
    module, x = Remembers(), torch.randn(4)
    assert failure(lambda x: module(x), x, backend="eager") is None
    message = failure(lambda x: module(x), x, backend=swapping(torch.tanh, torch.sigmoid))
    assert "module.sums['tanh'][0] is off" in message
    assert (module.calls, module.last, module.sums["tanh"][0].any()) == (0, None, False)


@dataclass(slots=True)
class Pair:
    first: torch.Tensor
    second: torch.Tensor


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda pair: Pair(pair.first + 1, torch.tanh(pair.second)), "output.second"),
        (lambda pair: (pair.first + 1, torch.tanh(pair.second).sum().item()), "output (Python"),
        (lambda pair: pair.first.copy_(torch.tanh(pair.second)).size(), "args[0].first"),
    ],
)
@pytest.mark.filterwarnings("ignore:other inputs gave the same output")
def test_a_result_is_compared_wherever_it_is_put(function, name):
    inputs = Pair(torch.zeros(4), torch.randn(4))
    assert failure(function, inputs, backend="eager") is None
    message = failure(function, inputs, backend=swapping(torch.tanh, torch.sigmoid))
    assert f"first divergence: {name}" in message
    assert not inputs.first.any()


class GrowingCache:
    def __init__(self):
        self.rows = []


def test_a_cache_object_is_fresh_for_each_run_and_shared_by_its_calls():
    cache, lengths = GrowingCache(), []

    def step(x, cache):
        lengths.append(len(cache.rows))
        cache.rows.append(x)
        return sum(cache.rows)

    assert_parity(step, lambda call: (torch.full((2,), call + 1.0), cache), modes=["eager"])
    assert lengths == [0, 1, 2, 3, 4] * 3 and cache.rows == []


def test_calls_may_return_different_numbers_of_results():
    def inputs(call):
        return torch.randn(5 - call, 2)

    assert failure(lambda x: x.unbind(), inputs, backend="eager") is None


def test_offsets_are_not_shuffled():
    inputs = torch.tensor([1, 2, 4, 5, 4, 3]), torch.tensor([0, 4])
    assert "calls: replay\n" in failure(nn.EmbeddingBag(6, 3), inputs, backend=stale)


def test_an_autocast_inside_the_module_sets_the_tolerance():
    module = mlp()

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return module(x).float()

    rounds_less = swapping(torch.tanh, lambda x: torch.tanh(x * 1.01))
    assert failure(forward, torch.randn(4, 8), backend=rounds_less) is None
    assert failure(module, torch.randn(4, 8), backend=rounds_less)
    assert failure(forward, torch.randn(4, 8), backend=swapping(torch.tanh, torch.sigmoid))


def test_a_module_that_dynamo_skips_is_no_pass():
    message = failure(torch.compiler.disable(lambda x: x + 1), torch.ones(4), backend="eager")
    assert "not run: nothing was compiled" in message and "no verdict" in message


def test_inductor_draws_eagers_random_numbers():
    assert failure(lambda x: x + torch.rand_like(x), torch.ones(4, 8)) is None


def test_dropout_in_training_mode_is_named():
    module, x = mlp(nn.Dropout(0.5)), torch.randn(4, 8)
    other_mask = swapping(F.dropout, lambda x, *args: F.dropout(x.flip(0), *args).flip(0))
    assert "dropout is in training mode (1)" in failure(module, x, backend=other_mask)
    with pytest.warns(UserWarning, match="dropout is in training mode"):
        assert_parity(module, x, backend="eager")
    assert failure(module.eval(), x, backend=other_mask) is None


def test_state_that_cannot_be_restored_is_named():
    history = []

    def remembers(x):
        history.append(x)
        return x * len(history)

    assert "eager differs from itself" in failure(remembers, torch.ones(4), modes=["eager"])


def test_inputs_that_cannot_be_varied_are_named():
    with pytest.warns(UserWarning, match="a stale result would pass"):
        assert_parity(nn.Embedding(2, 4), torch.ones(3, dtype=torch.long), modes=["eager"])


@pytest.mark.parametrize(
    ("module", "settings", "words"),
    [
        (torch.relu, {"modes": ["graph"]}, "needs CUDA"),
        (torch.relu, {"modes": ["fast"]}, "one or more of"),
        (torch.relu, {"modes": []}, "one or more of"),
        (torch.relu, {"backend": "fast"}, "no backend is named"),
        (torch.compile(nn.ReLU()), {}, "uncompiled"),
        (lambda x: None, {}, "nothing to compare"),
    ],
)
def test_bad_input_is_refused(module, settings, words):
    with pytest.raises(InputError, match=words):
        assert_parity(module, torch.ones(4), **settings)


def failure_of_program(name, device, settings):
    torch.manual_seed(dist.get_rank())
    x, w = torch.randn(2, programs.SIZE, programs.SIZE, device=device)
    return failure(getattr(programs, name), (x, w), **settings)


@pytest.mark.parametrize("device", DEVICES)
def test_inductors_race_fails_on_every_rank_and_the_backend_passes(device):
    first, second = on_ranks(failure_of_program, "wait_on_view", device, {}, device=device)
    assert first == second
    assert "wrong modes: compile" in first and "calls: warm-up, record, replay" in first
    fenced = {"backend": "graphfence"}
    assert on_ranks(failure_of_program, "wait_on_view", device, fenced, device=device) == [None] * 2


def reads_early():
    def program(x):
        summed = x.clone()
        work = dist.all_reduce(summed, async_op=True)
        result = summed + 1
        work.wait()
        return result

    return failure(program, torch.ones(4, 8), modes=["eager"])


def test_a_race_in_eager_code_is_not_taken_for_the_reference():
    message, _ = on_ranks(reads_early)
    assert "wrong modes: eager; rank counts: 2; calls: warm-up, record, replay" in message


def failure_with_dtensor(device):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    module = parallelize_module(mlp().to(device), init_device_mesh(device, (2,)), plan)
    return failure(module, torch.randn(4, 8, device=device), backend="aot_eager", modes=["compile"])


def test_a_dtensor_module_agrees():
    assert on_ranks(failure_with_dtensor, "cpu") == [None, None]


@pytest.mark.gpu
def test_all_four_modes_agree_on_a_module_with_state():
    modes = ["eager", "compile", "reduce-overhead", "graph"]
    module = nn.Sequential(mlp(), nn.BatchNorm1d(8)).cuda()
    assert failure(module, torch.randn(4, 8, device="cuda"), modes=modes) is None


@pytest.mark.gpu
def test_a_mode_that_does_not_capture_is_no_pass():
    message = failure(lambda x: x.mul_(2) + 1, torch.randn(4, 8, device="cuda"))
    assert "NOT CAPTURED" in message and "no verdict" in message
