"""Gives each rank of a job its GPU."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from graphfence.codec import Codec
from graphfence.distributed.launch.peers import Peers
from graphfence.distributed.launch.rank import is_rank, pose_as_a_host


@dataclass(frozen=True, slots=True)
class _View:
    """The GPUs that a rank sees and the one it prefers. `told` means its launcher chose it."""

    host: str
    gpus: tuple[str, ...]
    index: int
    told: bool


def own_gpu() -> int:
    """The index of this rank's GPU, chosen without asking the other ranks."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    # A current device other than 0 is the program's own choice.
    current = torch.cuda.current_device()
    return current or (int(os.environ["RANK"]) % torch.cuda.device_count() if is_rank() else 0)


def agree_on_gpu(peers: Peers) -> tuple[int, bool]:
    """Returns this rank's GPU index and whether ranks share a GPU. If so, it prepares NCCL."""
    told = "LOCAL_RANK" in os.environ
    index = own_gpu() if told else torch.cuda.current_device()
    codec, own = Codec([_View]), _View(socket.gethostname(), visible_gpus(), index, told)
    views = [codec.loads(each) for each in peers.gather(codec.dumps(own).encode())]
    indices = [_index(views, rank) for rank in range(peers.size)]
    taken = {(view.host, view.gpus[index]) for view, index in zip(views, indices, strict=True)}
    shared = len(taken) < peers.size
    if shared:
        pose_as_a_host(peers.rank, one_host=all(view.host == own.host for view in views))
    return indices[peers.rank], shared


def visible_gpus() -> tuple[str, ...]:
    """The GPUs' UUIDs, because the meaning of an index depends on CUDA_VISIBLE_DEVICES."""
    count = torch.cuda.device_count()
    return tuple(str(torch.cuda.get_device_properties(index).uuid) for index in range(count))


def _index(views: Sequence[_View], rank: int) -> int:
    """With no LOCAL_RANK, as under srun, ranks that see the same GPUs take them in order."""
    own = views[rank]
    beside = [r for r, view in enumerate(views) if (view.host, view.gpus) == (own.host, own.gpus)]
    if own.told or any(views[r].index for r in beside):
        return own.index
    return beside.index(rank) % len(own.gpus)
