"""Asynchronous copies between the host and the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Pins an array for a `non_blocking` copy. PyTorch keeps the memory until the copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: type, device: torch.device) -> Tensor:
    return staged(np.array(values, dtype), device).to(device, non_blocking=True)


def read_later(tensor: Tensor) -> Callable[[], Any]:
    """Starts to copy the tensor's current values, and returns a function that waits for them."""
    if not tensor.is_cuda:
        return tensor.clone().tolist
    host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> Any:
        copied.synchronize()
        return host.tolist()

    return read
