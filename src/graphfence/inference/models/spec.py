"""Everything in which the supported decoders differ."""

from dataclasses import dataclass, field

from graphfence.parallel.plan import Shard, plan_shards


@dataclass(frozen=True, slots=True)
class Rope:
    """The angle by which each pair of a head turns per token, and a factor on the result."""

    frequencies: tuple[float, ...] = field(repr=False)
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class LayerSpec:
    rope: Rope
    # How many tokens its attention sees, or 0 for all.
    window: int = 0
    head_norms: bool = False


@dataclass(frozen=True, slots=True)
class Spec:
    vocabulary: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    layers: tuple[LayerSpec, ...]
    attention_scale: float
    eps: float = 1e-5
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    # If not 0, the shards' edges in the columns of every MLP and expert are multiples of it.
    mlp_chunk: int = 0

    def shards(self, ranks: int) -> list[Shard]:
        sizes = self.heads, self.kv_heads, self.mlp, self.vocabulary
        return plan_shards(*sizes, ranks, self.mlp_chunk)

    def weights_per_step(self, shard: Shard) -> int:
        """The elements of a shard's matrices that a decode step reads."""
        layer = 2 * (len(shard.query) + len(shard.kv)) * self.head_width + 3 * len(shard.mlp)
        return self.width * (len(self.layers) * layer + len(shard.vocabulary))

    def weights_held(self, shard: Shard) -> int:
        return self.weights_per_step(shard) + (not self.tied) * len(shard.vocabulary) * self.width

    def cache_per_step(self, shard: Shard, context: int) -> int:
        """The elements of one sequence's cache that a decode step reads."""
        tokens = sum(min(context, layer.window or context) for layer in self.layers)
        return 2 * len(shard.kv) * self.head_width * tokens


def features(heads: range, spec: Spec) -> range:
    return range(heads.start * spec.head_width, heads.stop * spec.head_width)
