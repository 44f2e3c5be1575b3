"""Everything in which the supported decoders differ."""

from dataclasses import dataclass

from graphfence.parallel.plan import Shard, plan_shards


@dataclass(frozen=True, slots=True)
class Spec:
    vocabulary: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    # One for each layer: how many tokens its attention sees, or 0 for all.
    windows: tuple[int, ...]
    frequencies: tuple[float, ...]
    attention_scale: float
    eps: float = 1e-5
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    rope_scale: float = 1.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def layers(self) -> int:
        return len(self.windows)

    def shards(self, ranks: int) -> list[Shard]:
        return plan_shards(self.heads, self.kv_heads, self.mlp, self.vocabulary, ranks)

    def weights_per_step(self, shard: Shard) -> int:
        """The elements of a shard's matrices that a decode step reads."""
        attention = 2 * (len(shard.query) + len(shard.kv)) * self.head_width
        return self.width * (self.layers * (attention + 3 * len(shard.mlp)) + len(shard.vocabulary))

    def weights_held(self, shard: Shard) -> int:
        return self.weights_per_step(shard) + (not self.tied) * len(shard.vocabulary) * self.width

    def cache_per_step(self, shard: Shard, context: int) -> int:
        """The elements of one sequence's cache that a decode step reads."""
        tokens = sum(min(context, window or context) for window in self.windows)
        return 2 * len(shard.kv) * self.head_width * tokens


def features(heads: range, spec: Spec) -> range:
    return range(heads.start * spec.head_width, heads.stop * spec.head_width)
