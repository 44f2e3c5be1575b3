"""Everything in which the supported decoders differ."""

from dataclasses import dataclass, field, replace

from graphfence.distributed.plan import Shard, columns, plan_shards
from graphfence.errors import InputError
from graphfence.inference.kernels.ops import SILU, Activation


@dataclass(frozen=True, slots=True)
class Rope:
    """The angle by which each pair of a head turns per token, and a factor on the result.

    Pairs past the `frequencies` stay as they are, so with none there is no RoPE.
    """

    frequencies: tuple[float, ...] = field(repr=False)
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Experts:
    """`count` MLPs of `mlp` columns each, of which a token takes the `chosen` best."""

    count: int
    chosen: int
    mlp: int
    # Whether the chosen experts' weights add up to 1, or those of all experts.
    renormalizes: bool = True
    # In the router too.
    bias: bool = False

    def used_by(self, tokens: int) -> float:
        """How many of them so many tokens choose, if they choose at random."""
        return self.count * (1 - (1 - self.chosen / self.count) ** tokens)


@dataclass(frozen=True, slots=True)
class LayerSpec:
    rope: Rope
    # How many tokens its attention sees, or 0 for all.
    window: int = 0
    # Queries and keys are normalized head by head, or across all heads.
    head_norms: bool = False
    norms_across_heads: bool = False
    # Whether attention and the MLP each have a norm on their input, and on their output.
    norms_before: bool = True
    norms_after: bool = False
    sinks: bool = False
    activation: Activation = SILU
    # A layer has a dense MLP, experts, or both side by side.
    dense: bool = True
    experts: Experts | None = None


@dataclass(frozen=True, slots=True)
class Spec:
    """Where no layer has a dense MLP, `mlp` is an expert's."""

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
    # What a norm adds to its stored weight.
    norm_offset: float = 0.0
    # The `model_type` whose tensor names the checkpoint has.
    family: str = "llama"

    @property
    def experts(self) -> Experts | None:
        """All layers that have experts have the same."""
        return next((layer.experts for layer in self.layers if layer.experts), None)

    def shards(self, ranks: int) -> list[Shard]:
        sizes = self.heads, self.kv_heads, self.mlp, self.vocabulary
        shards = plan_shards(*sizes, ranks, self.mlp_chunk)
        if (experts := self.experts) is None:
            return shards
        if ranks > experts.mlp:
            raise InputError(
                f"{ranks} ranks, but this model's experts have {experts.mlp} columns: "
                f"use --ranks {experts.mlp} or fewer"
            )
        parts = columns(experts.mlp, ranks, self.mlp_chunk)
        return [replace(shard, experts=part) for shard, part in zip(shards, parts, strict=True)]

    def weights_per_step(self, shard: Shard, batch: int = 1) -> int:
        """The elements of a shard's matrices that a decode step reads."""
        experts = self.experts
        return self._weights(shard, experts.used_by(batch) if experts else 0)

    def weights_held(self, shard: Shard) -> int:
        experts, embedding = self.experts, (not self.tied) * len(shard.vocabulary) * self.width
        return self._weights(shard, experts.count if experts else 0) + embedding

    def cache_per_step(self, shard: Shard, context: int) -> int:
        """The elements of one sequence's cache that a decode step reads."""
        tokens = sum(min(context, layer.window or context) for layer in self.layers)
        return 2 * len(shard.kv) * self.head_width * tokens

    def inner_bytes(self, shard: Shard, itemsize: int) -> int:
        """A bound on one token's activations inside an MLP."""
        dense, experts = 4 * itemsize * len(shard.mlp), self.experts
        if experts is None:
            return dense
        return dense + experts.chosen * (4 * itemsize * len(shard.experts) + 12 * self.width)

    def _weights(self, shard: Shard, experts: float) -> int:
        rows = float(len(shard.vocabulary))
        for layer in self.layers:
            rows += 2 * (len(shard.query) + len(shard.kv)) * self.head_width
            rows += layer.dense * 3 * len(shard.mlp)
            if layer.experts is not None:
                rows += layer.experts.count + experts * 3 * len(shard.experts)
        return round(rows * self.width)


def features(heads: range, spec: Spec) -> range:
    return range(heads.start * spec.head_width, heads.stop * spec.head_width)
