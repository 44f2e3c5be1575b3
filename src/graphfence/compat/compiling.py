"""What compiled and captured code needs of PyTorch, and has no public name."""

import threading
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_shared_trees: dict[str, Any] = {}


def mark_static_address(tensor: Tensor) -> None:
    """Without the mark, cudagraph trees refuse to capture a graph that mutates this input."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    """One compilation for every size above 1, from the first call on."""
    if tensor.shape[dimension] > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def assert_on_device(fact: Tensor, message: str) -> None:
    """An assertion that does not wait for the device, so that it compiles and captures."""
    torch._assert_async(fact, message)


def skipped_captures() -> int:
    """Trees fall back to running without a graph, and say so only in a log and in this counter."""
    from torch._dynamo.utils import counters

    return counters["inductor"]["cudagraph_skips"]


def share_trees() -> None:
    """Trees belong to a thread. Another would fail to find them, or record them all again."""
    from torch._inductor.cudagraph_trees import local

    fresh: dict[str, Any] = {
        "tree_manager_containers": {},
        "tree_manager_locks": defaultdict(threading.Lock),
    }
    for name, empty in fresh.items():
        setattr(local, name, _shared_trees.setdefault(name, vars(local).get(name, empty)))


def trees_stage(device: torch.device) -> str | None:
    """What trees did in the last call on `device`: "warm-up", "record" or "replay"."""
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(device.index, create_if_none_exists=False)
    stages = {"WARMUP": "warm-up", "RECORDING": "record", "EXECUTION": "replay"}
    return None if manager is None else stages.get(manager.path_state.name)
