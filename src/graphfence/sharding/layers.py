"""Sharded layers on plain local tensors. Their parameters start uninitialized: `load` fills them.

Sizes are those of the whole layer. A rank holds an even share unless it is told which part.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from graphfence.compat.compiling import assert_on_device
from graphfence.distributed.group import Group
from graphfence.distributed.lookup import lookup
from graphfence.distributed.plan import split
from graphfence.errors import InputError
from graphfence.sharding.gradients import fan_out, float32_linear, join_shards, sum_shards

Device = torch.device | str | None


class ColumnParallelLinear(nn.Module):
    """A linear layer whose output features are divided among the ranks.

    `parts` are the ranges of features that this rank holds, as for a fused QKV projection.
    With `gather_output` every rank gets all features, and otherwise only its own.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        parts: Sequence[range] | None = None,
        gather_output: bool = False,
        group: ProcessGroup | Group | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if gather_output and parts is not None:
            raise InputError("gather_output joins even shares: leave out either it or parts")
        self.group = Group.of(group)
        self.in_features, self.out_features = in_features, out_features
        self.parts = tuple(
            _share(out_features, part, self.group)
            for part in parts or [None]  # type: ignore[list-item]
        )
        self.widths = tuple(map(len, split(out_features, self.group.size))) if gather_output else ()
        held = sum(map(len, self.parts))
        self.weight = _empty((held, in_features), device, dtype)
        self.bias = _empty((held,), device, dtype) if bias else None

    @torch.no_grad()
    def load(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Copies this rank's part of the whole layer's [out, in] weight and its bias."""
        _check_whole(weight, (self.out_features, self.in_features), bias, self.bias)
        for held, whole in ((self.weight, weight), (self.bias, bias)):
            if held is not None and whole is not None:
                held.copy_(torch.cat([whole[part.start : part.stop] for part in self.parts]))

    def forward(self, x: Tensor) -> Tensor:
        out = F.linear(fan_out(x, self.group), self.weight, self.bias)
        return join_shards(out, self.group, self.widths) if self.widths else out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, parts={list(self.parts)}"


class RowParallelLinear(nn.Module):
    """A linear layer whose input features are divided among the ranks.

    It takes this rank's `part` of the features, and gives every rank the whole output. The ranks'
    partial results stay in float32 until they are summed, so a 16-bit output is rounded only once.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        part: range | None = None,
        group: ProcessGroup | Group | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.group = Group.of(group)
        self.in_features, self.out_features = in_features, out_features
        self.part = _share(in_features, part, self.group)
        self.weight = _empty((out_features, len(self.part)), device, dtype)
        self.bias = _empty((out_features,), device, dtype) if bias else None

    @torch.no_grad()
    def load(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Copies this rank's part of the whole layer's [out, in] weight, and its bias."""
        _check_whole(weight, (self.out_features, self.in_features), bias, self.bias)
        self.weight.copy_(weight[:, self.part.start : self.part.stop])
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != len(self.part):
            raise InputError(
                f"an input of {x.shape[-1]} features, but this rank holds {len(self.part)} of "
                f"{self.in_features}: give it its own part, as a ColumnParallelLinear does"
            )
        if self.group.size == 1:
            return F.linear(x, self.weight, self.bias)
        weight: Tensor = self.weight
        device = x.device.type
        autocasts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
        if autocasts and weight.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
            x, weight = x.to(dtype), weight.to(dtype)
        in_16_bits = x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
        partial = float32_linear(x, weight) if in_16_bits else F.linear(x, weight)
        out = sum_shards(partial, self.group)
        # The bias is added after the sum, or it would count once per rank.
        return (out if self.bias is None else out + self.bias).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, part={self.part}"


class VocabParallelEmbedding(nn.Module):
    """An embedding whose rows are divided among the ranks. Every rank gets the whole output."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        part: range | None = None,
        group: ProcessGroup | Group | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.group = Group.of(group)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.part = _share(num_embeddings, part, self.group)
        self.weight = _empty((len(self.part), embedding_dim), device, dtype)

    @torch.no_grad()
    def load(self, weight: Tensor) -> None:
        """Copies this rank's rows of the whole table."""
        _check_whole(weight, (self.num_embeddings, self.embedding_dim), None, None)
        self.weight.copy_(weight[self.part.start : self.part.stop])

    def forward(self, tokens: Tensor) -> Tensor:
        known = (tokens >= 0) & (tokens < self.num_embeddings)
        assert_on_device(known.all(), "a token is outside the embedding's table")
        return sum_shards(lookup(tokens, self.weight, self.part.start), self.group)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, part={self.part}"


def _share(count: int, part: range | None, group: Group) -> range:
    if part is None:
        part = split(count, group.size)[group.rank]
    if part.step != 1 or not 0 <= part.start < part.stop <= count or count < group.size:
        raise InputError(
            f"rank {group.rank} of {group.size} would hold {part} of {count} features: "
            "each rank needs a run of at least one"
        )
    return part


def _empty(shape: tuple[int, ...], device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def _check_whole(
    weight: Tensor, shape: tuple[int, int], bias: Tensor | None, held_bias: Tensor | None
) -> None:
    if weight.shape != shape:
        raise InputError(f"a weight of {list(weight.shape)}, but the whole layer is {list(shape)}")
    if (bias is None) != (held_bias is None):
        raise InputError(f"this layer was made with bias={held_bias is not None}: load it likewise")
