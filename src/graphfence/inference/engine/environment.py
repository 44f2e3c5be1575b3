"""What this machine has, and which modes that allows."""

import platform
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from graphfence.errors import InputError
from graphfence.inference.runtime.options import DEVICES, MODES, resolve_options

_PACKAGES = ("graphfence", "torch", "triton", "transformers", "safetensors", "huggingface_hub")


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU ({torch.get_num_threads()} threads)"


def describe() -> dict[str, Any]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    nccl = dist.is_nccl_available()
    return {
        "platform": platform.platform(),
        "versions": {
            "python": platform.python_version(),
            **{name: _version(name) for name in _PACKAGES},
            "cuda": torch.version.cuda,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if nccl else None,
        },
        "devices": [
            device_name("cpu"),
            *(f"{g.name}, sm_{g.major}{g.minor}, {g.total_memory / 2**30:.0f} GiB" for g in gpus),
        ],
        "backends": {"gloo": dist.is_gloo_available(), "nccl": nccl and bool(gpus)},
        "modes": {
            device: {mode: _obstacle(mode, device) or "available" for mode in MODES}
            for device in DEVICES
        },
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _obstacle(mode: str, device: str) -> str | None:
    try:
        resolve_options(mode, device)
    except InputError as error:
        return str(error)
    return None
