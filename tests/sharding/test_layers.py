"""The public layers give the whole layer's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from rank_pool import DEVICES, on_ranks
from torch.testing import assert_close

from graphfence import ColumnParallelLinear, InputError, RowParallelLinear, VocabParallelEmbedding


def values_and_gradients():
    torch.manual_seed(0)
    shapes = [(11, 6), (7, 6), (7,), (6, 7), (6,), (5, 6)]
    table, up, up_bias, down, down_bias, head = (torch.randn(s, requires_grad=True) for s in shapes)
    tokens = torch.tensor([[0, 5, 6, 10]])
    inner = F.linear(F.embedding(tokens, table), up, up_bias).relu()
    expected = F.linear(F.linear(inner, down, down_bias), head)

    embedding, column = VocabParallelEmbedding(11, 6), ColumnParallelLinear(6, 7)
    row, gathered = RowParallelLinear(7, 6), ColumnParallelLinear(6, 5, False, gather_output=True)
    embedding.load(table)
    column.load(up, up_bias)
    row.load(down, down_bias)
    gathered.load(head)
    found = gathered(row(column(embedding(tokens)).relu()))
    for out in (found, expected):
        out.square().mean().backward()
    return [
        (found.detach(), expected.detach()),
        (embedding.weight.grad, table.grad[embedding.part]),
        (column.weight.grad, up.grad[column.parts[0]]),
        (column.bias.grad, up_bias.grad[column.parts[0]]),
        (row.weight.grad, down.grad[:, row.part]),
        (row.bias.grad, down_bias.grad),
        (gathered.weight.grad, head.grad[gathered.parts[0]]),
    ]


def test_uneven_shards_and_no_group_at_all():
    for pairs in [*on_ranks(values_and_gradients), values_and_gradients()]:
        for found, expected in pairs:
            assert_close(found, expected)


def row_layer_in_16_bits(device, how):
    """Rank 0's part is 257, which bfloat16 rounds to 256, and rank 1's is -256."""
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    row = RowParallelLinear(4, 1, device=device, dtype=dtype)
    row.load(torch.tensor([[256.0, 1, -256, 0]]), torch.tensor([0.5]))
    x = torch.ones(1, 3, 2, device=device, dtype=dtype, requires_grad=True)
    run = torch.compile(row, backend="aot_eager", fullgraph=True) if how == "compile" else row
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        out = run(x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and torch.equal(x.grad[0, :1], row.weight.detach())
    return out.flatten().tolist(), row.weight.grad.tolist(), row.bias.grad.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["eager", "autocast", "compile"])
def test_a_row_layer_rounds_only_the_sum(how, device):
    found = on_ranks(row_layer_in_16_bits, device, how, device=device)
    assert found == [([1.5] * 3, [[3, 3]], [3])] * 2


def test_a_weight_of_another_shape_or_a_missing_bias_is_refused():
    with pytest.raises(InputError, match=r"the whole layer is \[7, 6\]"):
        ColumnParallelLinear(6, 7).load(torch.zeros(6, 7), torch.zeros(7))
    with pytest.raises(InputError, match="bias=True"):
        RowParallelLinear(6, 7).load(torch.zeros(7, 6))


def test_an_input_that_the_whole_layer_would_refuse():
    with pytest.raises(InputError, match="an input of 6 features, but this rank holds 3 of 6"):
        RowParallelLinear(6, 7, part=range(3))(torch.zeros(6))
    embedding = VocabParallelEmbedding(5, 2)
    for run in (embedding, torch.compile(embedding, backend="aot_eager", fullgraph=True)):
        for token in (5, -1):
            with pytest.raises(RuntimeError, match="outside the embedding's table"):
                run(torch.tensor([0, token]))
