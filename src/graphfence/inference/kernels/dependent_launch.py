"""How kernels are launched: as programmatic dependent launches on NVIDIA's SM90 and later."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton's default for this is changing, so every launch states it.
FUSED = {"enable_fp_fusion": True}


@functools.cache
def launch_options(device: torch.device, fused: bool = True) -> dict[str, bool]:
    """The keywords of a launch: Triton's own, and the `PDL` constant of our kernels.

    A fused multiply-add rounds once, and where the compiler fuses depends on the code around it.
    So a kernel whose bits must not depend on its tile is launched with `fused=False`.
    """
    # Triton's ROCm back end refuses `launch_pdl`, even where it is false.
    early = {"PDL": True, "launch_pdl": True} if launches_early(device) else {"PDL": False}
    return early | {"enable_fp_fusion": fused}


def register_limit(most: int | None) -> dict[str, int]:
    """The keyword that bounds a kernel's registers. ROCm refuses it."""
    return {"maxnreg": most} if most and torch.version.hip is None else {}


def launches_early(device: torch.device) -> bool:
    # Under ROCm the device is "cuda" too, and gfx942 reports the capability (9, 4).
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def release_next(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
