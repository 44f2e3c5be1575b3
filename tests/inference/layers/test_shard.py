"""How a model's layers are divided among ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphfence import InputError
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.seeded.configs import seeded_config


def spec_of(heads, kv_heads, mlp, tokens):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": heads}
    sizes |= {"intermediate_size": mlp, "vocab_size": tokens}
    return read_config(seeded_config("random:micro") | sizes)[1]


@given(
    st.integers(1, 8), st.integers(1, 8), st.integers(64, 3000), st.integers(64, 3000), st.data()
)
def test_shards_cover_everything_once_with_just_the_kv_heads_needed(kv, group, mlp, tokens, data):
    heads = kv * group
    spec = spec_of(heads, kv, mlp, tokens)
    attention, feed_forward = spec.layers[0]
    shards = [
        attention.sharding(shard) | feed_forward.sharding(shard) | {"tokens": shard.vocabulary}
        for shard in spec.shards(data.draw(st.integers(1, heads)))
    ]
    wholes = ("query heads", heads, 1), ("MLP columns", mlp, 16), ("tokens", tokens, 16)
    for part, count, slack in wholes:
        parts = [shard[part] for shard in shards]
        assert [index for each in parts for index in each] == list(range(count))
        assert max(map(len, parts)) - slack <= min(map(len, parts)) > 0
    for shard in shards:
        assert set(shard["KV heads"]) == {head // group for head in shard["query heads"]}


def test_more_ranks_than_heads():
    with pytest.raises(InputError, match="has 9 attention heads: use --ranks 9 or fewer"):
        spec_of(9, 3, 1536, 49152).shards(16)
