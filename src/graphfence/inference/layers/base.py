"""What a kind of layer provides to the decoder, the loader and the cache.

A `Mixer` carries information between tokens, as attention does. A `FeedForward` works on each token
alone. Both are frozen descriptions of the whole model's layer, which can be pickled and hold no
tensors. `build` turns one into the module that runs one rank's shard of it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.layers.linear import Product, RankContext, row_parallel
from graphfence.inference.layers.norm import Norms
from graphfence.inference.layers.parameters import Parameters, allocate
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard

# A mixer's state on one rank: a tensor for each of its `StateSpec`s and `PositionTable`s.
State = dict[str, Tensor]
# A mixer with recurrent state also finds a table under this name: see `DeltaNetState.table`.
STATE_TABLE = "state_table"


class PositionTable(Protocol):
    """Constants with a row for each position. Layers whose descriptions are equal share one."""

    def table(self, positions: int, device: torch.device) -> Tensor: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class StateSpec:
    """One tensor that a mixer keeps between steps on one rank.

    Paged state has an entry for each token, and is allocated as [pages, heads, PAGE_TOKENS,
    *shape]. Other state is recurrent, and has an entry for each running sequence and for each
    snapshot in the prefix cache: [entries, heads, *shape].
    """

    # Which of the whole model's heads this rank keeps.
    heads: range
    shape: tuple[int, ...]
    dtype: torch.dtype
    paged: bool = True
    # How many of the latest tokens are read, or 0 for all. A mixer's tensors share one window.
    window: int = 0
    # Whether `shape` starts with a number of recent tokens, to which `--draft-tokens` is added.
    grows_with_drafts: bool = False

    @property
    def entry_bytes(self) -> int:
        return len(self.heads) * math.prod(self.shape) * self.dtype.itemsize

    def bytes_read(self, context: int) -> int:
        """What a decode step reads for one sequence that is `context` tokens long."""
        return self.entry_bytes * (min(context, self.window or context) if self.paged else 1)


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    """What mixers and feed-forwards have in common. Each adds its output to the residual stream."""

    # The module's name within its layer, as in `layers.0.attention`.
    name: ClassVar[str]
    hidden_size: int
    norms: Norms
    # A factor on the output, before it is added.
    residual_scale: float = 1.0

    @abstractmethod
    def rank_limit(self, exact: ExactChunks | None) -> RankLimit:
        """The most ranks that can share it."""

    @abstractmethod
    def sharding(self, shard: Shard) -> dict[str, range]:
        """What a rank holds of it, under the headings that a dry run prints."""

    @abstractmethod
    def parameters(self, shard: Shard) -> Parameters:
        """A rank's parameters apart from the `norms`. Checkpoint names start within the layer."""

    @abstractmethod
    def exact_terms(self, exact: ExactChunks) -> int:
        """How many chunks `--exact` adds up, over all ranks, for one element of the output."""

    @abstractmethod
    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """The module that runs a rank's shard, with uninitialized parameters."""

    def all_parameters(self, shard: Shard) -> Parameters:
        return self.norms.parameters(self.hidden_size) | self.parameters(shard)


@dataclass(frozen=True, kw_only=True)
class Mixer(Sublayer):
    """Its module is called as `module(rank, hidden, batch, state)`, and returns the new stream."""

    heads: int
    # An earlier layer whose state this one reads. It then declares no state of its own.
    state_of_layer: int | None = None

    @abstractmethod
    def state(self, shard: Shard, dtype: torch.dtype) -> dict[str, StateSpec]:
        """What the cache allocates for it on a rank whose activations have this `dtype`."""

    def position_tables(self) -> dict[str, PositionTable]:
        """The tables that the cache builds for it, as long as the longest sequence that fits."""
        return {}


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    """Its module is called as `module(rank, hidden, residual)`, and adds its output to `residual`.

    The two differ only where a layer has several feed-forwards side by side. In a layer with a
    `LayerOutput`, the first of them has None for its `residual`, and so it cannot have a bias.
    """

    intermediate_size: int

    @abstractmethod
    def activation_bytes(self, shard: Shard, itemsize: int) -> int:
        """An upper bound on the memory that one token needs inside it."""


Kind = TypeVar("Kind", bound=Sublayer)


class SublayerModule(nn.Module, Generic[Kind]):
    """One rank's shard of a mixer or a feed-forward. Each declared parameter is an attribute."""

    norm: Tensor | None
    output_norm: Tensor | None

    def __init__(self, spec: Kind, shard: Shard, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.spec, self.eps = spec, spec.norms.eps
        allocate(self, spec.all_parameters(shard), device, dtype)

    def add_output(
        self,
        rank: RankContext,
        x: Tensor,
        linear: Linear,
        residual: Tensor | None,
        routing: Routing | None = None,
        beside: Product | None = None,
    ) -> Tensor:
        """Projects `x` back to the residual stream, applies any output norm, and adds it."""
        assert residual is not None or linear.bias is None
        scale = self.spec.residual_scale
        summed = partial(row_parallel, rank, x, linear, scale=scale, routing=routing, beside=beside)
        if self.output_norm is None:
            return summed(residual=residual)
        # The bias is added only along with a residual, so a matrix with one is given zeros.
        zeros = None if linear.bias is None or residual is None else torch.zeros_like(residual)
        return rank.ops.add_norm(residual, summed(residual=zeros), self.output_norm, self.eps)
