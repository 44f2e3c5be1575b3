"""`parallelize`, against the whole model that it started from."""

import contextlib
import copy
import io
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks
from torch import nn

from graphfence import InputError, parallelize

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of_example(name):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name))["main"]()
    return output.getvalue()


def test_gpt2_with_uneven_heads_and_vocabulary_agrees_and_stays_tied():
    def parameters(heads, rows):
        whole = 1024 * 80 + 3 * 2 * 80 + 2 * 80  # positions, norms, the row layers' biases
        return whole + rows * 80 + heads * 16 * (3 * 81 + 80) + 160 * (81 + 80)

    first, second = on_ranks(output_of_example, "shard_gpt2.py")
    assert f"holds {parameters(3, 25129):,} parameters and agrees" in first
    assert f"holds {parameters(2, 25128):,} parameters and agrees" in second


def test_bert_trains_like_the_whole_model():
    outputs = on_ranks(output_of_example, "shard_bert.py")
    assert all("has the whole model's losses" in output for output in outputs)


class GroupedAttention(nn.Module):
    """Six query heads on three KV heads, all from one projection."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8, padding_idx=0)
        self.qkv, self.out = nn.Linear(8, 48), nn.Linear(24, 8)
        self.kv_width = 12

    def forward(self, tokens):
        fused = self.qkv(self.embed(tokens)).split([2 * self.kv_width, *[self.kv_width] * 2], -1)
        heads = [each.unflatten(-1, (-1, 4)).transpose(1, 2) for each in fused]
        mixed = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def compare_grouped_attention():
    torch.manual_seed(0)
    whole, tokens = GroupedAttention(), torch.tensor([[0, 3, 10, 0, 7]])
    whole.out.requires_grad_(False)
    plan = {
        "embed": "vocabulary",
        "qkv": {"style": "column", "heads": 3, "fused": [24, 12, 12]},
        "kv_width": {"style": "count", "heads": 3},
        "out": {"style": "row", "heads": 3},
    }
    sharded = parallelize(copy.deepcopy(whole), plan)
    torch.testing.assert_close(sharded(tokens), whole(tokens))
    for model in (whole, sharded):
        model(tokens).square().sum().backward()
    rows = whole.embed.weight.grad.split(6)[dist.get_rank()]
    torch.testing.assert_close(sharded.embed.weight.grad, rows)
    return sharded.kv_width, sharded.out.weight.requires_grad


def test_unequal_fused_projections_padding_and_frozen_weights():
    assert on_ranks(compare_grouped_attention) == [(8, False), (4, False)]


@torch.no_grad()
def encoder_error():
    torch.manual_seed(0)
    whole = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    plan = {"layers.*.linear1": "column", "layers.*.linear2": "row"}
    x = torch.randn(2, 5, 8)
    return (parallelize(copy.deepcopy(whole), plan)(x) - whole(x)).abs().max().item()


def test_torchs_fused_encoder_does_not_bypass_the_shards():
    assert max(on_ranks(encoder_error)) < 1e-5


def refusal_of_one_head():
    with pytest.raises(InputError) as refusal:
        parallelize(GroupedAttention(), {"out": {"style": "row", "heads": 1}})
    return str(refusal.value)


def test_more_ranks_than_heads_are_refused_on_every_rank():
    assert on_ranks(refusal_of_one_head) == ["out: 2 ranks, but 1 heads: use 1 ranks or fewer"] * 2


def refusal_of_a_difference(name):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40))
    layers = list(module)
    module.state_dict()[name].view(-1)[1] += dist.get_rank()
    with pytest.raises(InputError) as refusal:
        parallelize(module, {"0": "gather"})
    assert list(module) == layers
    return str(refusal.value)


@pytest.mark.parametrize("name", ["0.weight", "1.bias", "1.running_mean"])
def test_all_ranks_refuse_weights_that_differ_in_one_element(name):
    first, second = on_ranks(refusal_of_a_difference, name)
    assert f"different weights, such as {name}" in first and first == second


def output_after_two_calls():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(4)
    expected = module(x)
    for name in "01":
        parallelize(module, {name: "gather"})
    return torch.allclose(module(x), expected)


def test_layers_that_are_already_sharded_may_differ():
    assert on_ranks(output_after_two_calls) == [True, True]


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 2


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (["first"], "a dict from layer names"),
        ({"missing": "row"}, "names no layer"),
        ({"first": "count"}, "names no integer"),
        ({"first": "sideways"}, "use one of column, row"),
        ({"first": {"style": "row", "fused": 2}}, "has no option 'fused'"),
        ({"first": {"style": "row", "heads": 0}}, "positive integer"),
        ({"first": {"style": "row", "heads": 3}}, "first: 8 features do not divide into 3"),
        ({"first": {"style": "column", "fused": 3}}, "not fused=3"),
        ({"first": "row", "f*": "column"}, "two styles"),
        ({"first": "row", "scaled": "vocabulary"}, "a Scaled, but vocabulary takes a plain"),
        ({"first": "row", "attention.out_proj": "row"}, "reads this weight itself"),
        ({"first": "row", "normed": "row"}, "would be lost"),
    ],
)
def test_a_refused_plan_changes_nothing(plan, words):
    layers = {
        "first": nn.Linear(8, 8),
        "scaled": Scaled(4, 8),
        "attention": nn.MultiheadAttention(8, 2),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    }
    module = nn.ModuleDict(layers)
    with pytest.raises(InputError, match=words):
        parallelize(module, plan)
    assert dict(module) == layers


@pytest.mark.parametrize(
    "plan",
    [{"embed": "vocabulary"}, {"head": "gather"}, {"embed": "vocabulary", "head": "row"}],
    ids=str,
)
def test_a_plan_that_unties_a_weight_is_refused(plan):
    layers = {"embed": nn.Embedding(4, 8), "head": nn.Linear(8, 4)}
    layers["head"].weight = layers["embed"].weight
    module = nn.ModuleDict(layers)
    with pytest.raises(InputError, match=r"\.weight is tied to \w+\.weight"):
        parallelize(module, plan)
    assert dict(module) == layers


@pytest.mark.parametrize("style", ["column", "row"])
def test_a_shared_bias_stays_shared(style):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].bias = module[0].bias
    parallelize(module, {"*": style})
    assert module[1].bias is module[0].bias
