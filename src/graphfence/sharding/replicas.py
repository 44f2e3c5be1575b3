"""What the ranks agree on before they shard a module: its weights, and any reason to refuse.

They exchange it through the process group's store, so that no collective is added to the program.
"""

import json
import zlib

import torch
import torch.distributed as dist
from torch import Tensor, nn

from graphfence.distributed.launch.peers import Peers
from graphfence.errors import InputError
from graphfence.sharding.shards import Sharded

# A weight on a GPU is copied to the host in chunks of this size.
_CHUNK_BYTES = 1 << 26


def require_same_weights(module: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Raises on every rank unless all ranks hold the same parameters and persistent buffers."""
    if not _has_peers(group):
        return
    tensors = _replicated_tensors(module)
    own = json.dumps([_checksum(tensor) for tensor in tensors.values()])
    by_rank = [json.loads(text) for text in _exchange(own, group)]
    if len({len(checksums) for checksums in by_rank}) > 1:
        raise InputError("the ranks hold different modules: build the same one on every rank")
    for name, checksums in zip(tensors, zip(*by_rank, strict=True), strict=True):
        if len(set(checksums) - {None}) > 1:
            raise InputError(
                f"the ranks hold different weights, such as {name}, so their shards would add up "
                "to no rank's module: before parallelize, seed all ranks alike, load the same "
                "checkpoint on each, or broadcast the weights"
            )


def first_refusal(own: str, group: dist.ProcessGroup | None) -> str:
    """Waits for each rank's reason to refuse, which may be empty, and returns the first one."""
    return next(filter(None, _exchange(own, group)), "") if _has_peers(group) else own


def _has_peers(group: dist.ProcessGroup | None) -> bool:
    group = group or dist.group.WORLD
    return group is not None and group.size() > 1 and dist.get_backend(group) != "fake"


def _exchange(own: str, group: dist.ProcessGroup | None) -> list[str]:
    """Blocks until every rank has made this call, and returns their texts in rank order."""
    group = group or dist.group.WORLD
    assert group is not None
    store = dist.PrefixStore("graphfence/sharding", group.get_group_store())
    return [each.decode() for each in Peers(group.rank(), group.size(), store).gather(own.encode())]


def _replicated_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and persistent buffers, except those that are already sharded."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, layer in module.named_modules():
        if isinstance(layer, Sharded):
            continue
        tensors = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        for name, tensor in tensors:
            if name not in layer._non_persistent_buffers_set:
                found.setdefault(id(tensor), (f"{path}.{name}".removeprefix("."), tensor))
    return dict(found.values())


def _checksum(tensor: Tensor) -> int | None:
    """A CRC of every byte. None if there are no plain bytes, as in a meta tensor or a DTensor."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_meta or tensor.is_quantized:
        return None
    checksum = 0
    if tensor.numel():
        for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk.to("cpu", copy=True).numpy().data, checksum)
    return checksum
