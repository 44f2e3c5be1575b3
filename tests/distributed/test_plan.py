import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphfence import InputError
from graphfence.distributed.plan import plan_shards


@given(
    st.integers(1, 8), st.integers(1, 8), st.integers(64, 3000), st.integers(64, 3000), st.data()
)
def test_shards_cover_everything_once_with_just_the_kv_heads_needed(kv, group, mlp, tokens, data):
    heads = kv * group
    shards = plan_shards(heads, kv, mlp, tokens, data.draw(st.integers(1, heads)))
    for part, count, slack in (("query", heads, 1), ("mlp", mlp, 16), ("vocabulary", tokens, 16)):
        parts = [getattr(shard, part) for shard in shards]
        assert [index for each in parts for index in each] == list(range(count))
        assert max(map(len, parts)) - slack <= min(map(len, parts)) > 0
    for shard in shards:
        assert set(shard.kv) == {head // group for head in shard.query}


def test_more_ranks_than_heads():
    with pytest.raises(InputError, match="has 9 attention heads: use --ranks 9 or fewer"):
        plan_shards(9, 3, 1536, 49152, 16)
