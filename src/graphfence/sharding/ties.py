"""Keeps parameters that several layers share, such as a tied embedding and head, shared."""

from collections.abc import Mapping

from torch import nn

from graphfence.errors import InputError
from graphfence.sharding.layers import ColumnParallelLinear, RowParallelLinear
from graphfence.sharding.shards import Sharded


def keep_ties(module: nn.Module, shards: Mapping[nn.Module, Sharded]) -> None:
    """Makes the shards of tied layers share one parameter, or raises if they cannot.

    `shards` maps each whole layer to its shard, which has already replaced it in `module`.
    """
    names = {layer: name for name, layer in module.named_modules()}
    still_whole = dict(_whole_parameters(module, shards))
    first_holder: dict[int, Sharded] = {}
    for whole, shard in shards.items():
        for kind, _ in list(shard.named_parameters(recurse=False)):
            original = getattr(whole, kind)
            if kind == "bias" and isinstance(shard, RowParallelLinear):
                # A row layer's bias is not split, so it can stay the same parameter.
                shard.bias = original
                continue
            twin = first_holder.setdefault(id(original), shard)
            if id(original) in still_whole or _region(twin) != _region(shard):
                other = still_whole.get(id(original)) or f"{names[twin]}.{kind}"
                raise InputError(
                    f"{names[shard]}.{kind} is tied to {other}, and this plan would untie them: "
                    "shard both alike (vocabulary for an embedding, gather for its head), or "
                    "leave both whole"
                )
            setattr(shard, kind, getattr(twin, kind))


def _whole_parameters(
    module: nn.Module, shards: Mapping[nn.Module, Sharded]
) -> list[tuple[int, str]]:
    """The id and the name of each parameter that is still in the module."""
    originals = {shard: whole for whole, shard in shards.items()}
    found = []
    for path, layer in module.named_modules():
        # The heads of transformers' encoders keep a second name for their decoder's bias, which
        # only their checkpoints use.
        alias = getattr(originals.get(layer._modules.get("decoder")), "bias", None)
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter is not alias:
                found.append((id(parameter), f"{path}.{name}".removeprefix(".")))
    return found


def _region(shard: Sharded) -> tuple[bool, tuple[range, ...]]:
    """Which part of the whole weight a shard holds: whether by columns, and which ranges."""
    parts = shard.parts if isinstance(shard, ColumnParallelLinear) else (shard.part,)
    return isinstance(shard, RowParallelLinear), parts
