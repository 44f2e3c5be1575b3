"""CUDA graphs whose memory or host values change, and correct programs that look like them."""

from functools import partial

import torch
from checker.runs.judging import finds
from torch import nn

on_gpu = partial(finds, ranks=1, device="cuda")
stale = on_gpu("stale-graph")


def ones(size=1024):
    return torch.ones(size, device="cuda")


def captured(step, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        return graph, step()


def warmed(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    return step


def network():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).cuda(), ones(16)


@stale
def test_an_input_that_is_replaced_is_stale():
    x = ones()
    graph, _ = captured(lambda: x * 2)  # fault
    for _ in range(3):
        x = ones()  # fault
        graph.replay()  # fault


@stale
def test_state_that_a_capture_rebinds_is_stale():
    state, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        state = state + 1  # fault
    graph.replay()  # fault


@stale
def test_weights_that_are_loaded_by_assignment_are_one_finding():
    model, x = network()
    with torch.no_grad():
        graph, _ = captured(warmed(lambda: model(x)))
    model.load_state_dict(network()[0].state_dict(), assign=True)  # fault
    graph.replay()  # fault


@stale
def test_so_they_are_while_an_optimizer_keeps_the_old_ones():
    model, x = network()
    optimizer = torch.optim.SGD(model.parameters())
    graph, _ = captured(warmed(lambda: model(x)))
    model.load_state_dict(network()[0].state_dict(), assign=True)  # fault
    graph.replay()  # fault
    del optimizer


@stale
def test_weights_that_went_to_the_host_and_back_are_stale():
    model, x = network()
    with torch.no_grad():
        graph, _ = captured(warmed(lambda: model(x)))
    model.cpu().cuda()  # fault
    graph.replay()  # fault


@stale
def test_a_storage_that_was_given_up_and_made_again_is_stale():
    x = ones()
    graph, _ = captured(lambda: x * 2)
    x.untyped_storage().resize_(0)  # fault
    x.untyped_storage().resize_(4096)
    graph.replay()  # fault


@on_gpu()
def test_weights_that_are_loaded_in_place_swapped_back_or_captured_anew_are_clean():
    model, x = network()
    step = torch.no_grad()(lambda: model(x))
    first, _ = captured(warmed(step))
    model.load_state_dict(network()[0].state_dict())
    first.replay()
    own, model[0].weight.data = model[0].weight.data, torch.zeros(16, 16, device="cuda")
    step()
    model[0].weight.data = own
    first.replay()
    model[0].weight = nn.Parameter(torch.zeros(16, 16, device="cuda"))
    second, _ = captured(step)
    first.replay()
    second.replay()
    first.reset()
    del own
    second.replay()


def sharing():
    """The second graph's output has the memory of a temporary of the first."""
    x = ones()
    first, one = captured(lambda: x * 3 + 1)
    second, other = captured(lambda: x * 7, first.pool())
    return x, first, one, second, other


@stale
def test_an_output_that_is_kept_over_another_graphs_replay_is_stale():
    _x, first, _one, second, other = sharing()
    second.replay()
    first.replay()  # fault
    other.add_(1)  # fault


@stale
def test_so_is_one_that_a_third_graph_reads():
    _x, first, _one, second, other = sharing()
    third, _ = captured(lambda: other + 1)  # fault
    second.replay()
    first.replay()  # fault
    third.replay()  # fault


@on_gpu()
def test_graphs_of_one_pool_may_run_in_any_order_if_outputs_are_read_at_once():
    _x, first, one, second, other = sharing()
    for graph, output in [(second, other), (first, one), (first, one), (second, other)]:
        graph.replay()
        output.sum()
    one.sum()
    first.replay()
    other.zero_()
    other.sum()


@on_gpu()
def test_a_chain_of_graphs_may_drop_what_passes_between_them():
    x = ones()
    first, hidden = captured(lambda: x * 3 + 1)
    second, middle = captured(partial(torch.sin, hidden), first.pool())
    del hidden
    third, last = captured(partial(torch.cos, middle), first.pool())
    del middle
    for _ in range(2):
        for graph in (first, second, third):
            graph.replay()
        last.sum()


@stale
def test_a_host_value_that_went_through_host_ops_and_item_is_stale():
    x, length = ones(), torch.tensor([3, 5])
    graph, _ = captured(lambda: x[: (length + 1).max().item()].sum())  # fault
    graph.replay()
    length += 1  # fault
    graph.replay()  # fault


@stale
def test_one_that_numpy_changes_is_stale():
    x, scale = ones(), torch.tensor(2.0)
    array = scale.numpy()
    graph, _ = captured(lambda: x * scale)  # fault
    array[...] = 3
    graph.replay()  # fault


@on_gpu()
def test_host_values_that_stay_or_never_reach_the_graph_or_are_copied_at_each_replay_are_clean():
    x, scale, calls, pinned = ones(), torch.tensor(2.0), torch.tensor(0), torch.ones(1024)
    pinned = pinned.pin_memory()
    graph, _ = captured(lambda: (calls.add_(1), x.copy_(pinned, non_blocking=True) * scale))
    for step in range(3):
        scale.fill_(2.0)
        calls += 1
        pinned.fill_(step)
        graph.replay()
        torch.cuda.synchronize()


@on_gpu()
def test_a_graph_for_each_host_value_is_clean():
    x, scale, graphs = ones(), torch.tensor(0.0), []
    for value in (1, 2):
        scale.fill_(value)
        graphs.append(captured(lambda: x * scale))
    for graph, _ in graphs:
        graph.replay()


@stale
def test_a_pinned_buffer_that_is_replaced_is_stale():
    x, pinned = ones(), torch.ones(1024).pin_memory()
    graph, _ = captured(lambda: x.copy_(pinned, non_blocking=True))  # fault
    pinned = torch.zeros(1024).pin_memory()  # fault
    graph.replay()  # fault


def scheduled(rate):
    model, x = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, capturable=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    graph, _ = captured(warmed(step))
    for _ in range(3):
        graph.replay()
        schedule.step()


@stale
def test_a_learning_rate_that_is_a_number_is_frozen():
    scheduled(0.1)


@on_gpu()
def test_one_that_is_a_tensor_on_the_gpu_is_not():
    scheduled(torch.tensor(0.1, device="cuda"))


@on_gpu()
def test_graph_trees_follow_a_weight_that_is_replaced():
    model, x = network()
    compiled = torch.compile(lambda x: model(x), mode="reduce-overhead")
    with torch.no_grad():
        for step in range(6):
            compiled(x.clone()).sum()
            if step == 3:
                model.load_state_dict(network()[0].state_dict(), assign=True)
