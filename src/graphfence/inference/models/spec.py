"""A whole model as plain data: its layers, and what surrounds them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from graphfence.errors import InputError
from graphfence.inference.layers.base import FeedForward, Mixer, StateSpec, Sublayer
from graphfence.inference.layers.experts import Experts
from graphfence.inference.layers.layer_output import LayerOutput
from graphfence.inference.layers.norm import Norms
from graphfence.inference.layers.parameters import Parameters, ParameterSpec, TensorSlice
from graphfence.inference.layers.per_layer_embedding import PerLayerEmbedding
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard, aligned_split

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Layer:
    """A mixer and then a feed-forward. Several feed-forwards all take the same input."""

    mixer: Mixer
    feed_forwards: tuple[FeedForward, ...]
    # If there is one, the feed-forwards are given no residual, and this adds their sum to it.
    output: LayerOutput | None = None

    def __iter__(self) -> Iterator[Sublayer]:
        return filter(None, (self.mixer, *self.feed_forwards, self.output))


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    """What a family makes of a config. It can be pickled, and needs no transformers."""

    model_type: str
    vocabulary: int
    hidden_size: int
    # The most tokens that a sequence can have.
    context: int
    # The `Rope.switch` of its layers. A sequence that outgrows it is computed again.
    rope_switch: int = 0
    layers: tuple[Layer, ...]
    final_norm: Norms
    # Whether the embedding also serves as the output head.
    tied: bool = False
    embedding_scale: float = 1.0
    per_layer_embedding: PerLayerEmbedding | None = None
    logit_scale: float = 1.0
    # With this soft cap, the logits are `cap * tanh(logits / cap)`.
    logit_cap: float | None = None
    # Pairs of (another spelling of a part of a tensor's name, the spelling that the layers use).
    aliases: tuple[tuple[str, str], ...] = ()
    # The starts of the names of tensors that a checkpoint may hold, and that are never read.
    unused: tuple[str, ...] = ()
    # Set for a model that is to run with `--exact`.
    exact: ExactChunks | None = None

    @property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.layers for sublayer in layer]

    @property
    def experts(self) -> Experts | None:
        """The first mixture of experts, if the model has any."""
        return next((each for each in self.sublayers if isinstance(each, Experts)), None)

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a state for each sequence, as opposed to each token."""
        states = self.states(self.shards(1)[0], torch.float32)
        return any(not each.paged for state in states for each in state.values())

    def shards(self, ranks: int) -> list[Shard]:
        """Each rank's shard. Raises an `InputError` if the model cannot be split so many ways."""
        if ranks < 1:
            raise InputError(f"{ranks} ranks: use --ranks 1 or more")
        tokens = RankLimit(self.vocabulary, f"this model has {self.vocabulary} tokens")
        limits = [each.rank_limit(self.exact) for each in self.sublayers]
        most, reason = min([*limits, tokens], key=lambda limit: limit.ranks)
        if ranks > most:
            raise InputError(f"{ranks} ranks, but {reason}: use --ranks {most} or fewer")
        parts = enumerate(aligned_split(self.vocabulary, ranks))
        return [Shard(rank, ranks, vocabulary, self.exact) for rank, vocabulary in parts]

    def outer_parameters(self, shard: Shard) -> Parameters:
        """The parameters outside the layers: the embedding, the final norm and the output head."""
        shape = self.vocabulary, self.hidden_size
        block = shard.vocabulary, range(self.hidden_size)
        head = ParameterSpec((TensorSlice(HEAD, shape, block),), role="vocabulary")
        # A step looks up only a few rows of the embedding, unless it is the head too.
        embedding = replace(
            head, sources=(TensorSlice(EMBEDDING, shape, block),), read_probability=float(self.tied)
        )
        return {
            "embedding.weight": embedding,
            "norm": self.final_norm.weight("model.norm", self.hidden_size),
            "head.weight": None if self.tied else head,
        }

    def parameters(self, shard: Shard) -> dict[str, ParameterSpec]:
        """All of a rank's parameters, under the names that they have in the `Decoder`."""
        found = {name: each for name, each in self.outer_parameters(shard).items() if each}
        if (embedding := self.per_layer_embedding) is not None:
            # An adapter that adds tokens must add them to this table too.
            embedding = replace(embedding, vocabulary=max(embedding.vocabulary, self.vocabulary))
            own = embedding.parameters(shard).items()
            found |= {f"per_layer_embedding.{name}": each for name, each in own if each}
        for index, layer in enumerate(self.layers):
            for sublayer in layer:
                found |= {
                    f"layers.{index}.{sublayer.name}.{name}": replace(
                        each, prefix=f"model.layers.{index}."
                    )
                    for name, each in sublayer.all_parameters(shard).items()
                    if each is not None
                }
        return found

    def matrices(self, shard: Shard) -> dict[str, ParameterSpec]:
        """The weight of each of a rank's `Linear`s, under the name of that module."""
        found = self.parameters(shard).items()
        return {name.removesuffix(".weight"): each for name, each in found if each.role != "vector"}

    def states(self, shard: Shard, dtype: torch.dtype) -> list[dict[str, StateSpec]]:
        """What each layer keeps between steps on a rank."""
        return [layer.mixer.state(shard, dtype) for layer in self.layers]

    def weights_held(self, shard: Shard) -> int:
        """The number of elements in a rank's matrices."""
        return sum(math.prod(matrix.shape) for matrix in self.matrices(shard).values())

    def weights_per_step(self, shard: Shard, batch: int = 1) -> int:
        """How many of those elements a decode step of `batch` sequences reads."""
        matrices = self.matrices(shard).values()
        return round(sum(math.prod(each.shape) * each.share_read(batch) for each in matrices))

    def entry_bytes(self, shard: Shard, dtype: torch.dtype, *, paged: bool) -> int:
        """What a rank's cache holds for each token if `paged`, and otherwise for each sequence."""
        states = (each for state in self.states(shard, dtype) for each in state.values())
        return sum(each.entry_bytes for each in states if each.paged == paged)

    def cache_bytes(self, shard: Shard, dtype: torch.dtype, context: int) -> int:
        """The bytes of a rank's cache that a decode step reads for a sequence of this length."""
        states = self.states(shard, dtype)
        return sum(each.bytes_read(context) for state in states for each in state.values())
