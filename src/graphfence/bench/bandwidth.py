"""How fast this device reads its memory and multiplies: the limits for a step."""

import time
from collections.abc import Callable

import torch


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of a sum and a matrix-vector product, on more than caches hold."""
    on_gpu = device.type == "cuda"
    rows, dtype = (1 << 18, torch.bfloat16) if on_gpu else (1 << 16, torch.float32)
    matrix = torch.empty((rows, 4096), dtype=dtype, device=device).uniform_()
    vector = matrix[:1].clone()
    readers: list[Callable[[], torch.Tensor]] = [matrix.sum, lambda: vector @ matrix.T]
    if on_gpu:
        from graphfence.inference.kernels.linear.project import linear_product

        def with_our_kernel() -> torch.Tensor:
            out = vector.new_empty((1, rows), dtype=torch.float32)
            linear_product(out, vector, [matrix], format="")
            return out

        readers.append(with_our_kernel)
    passes = 20 if on_gpu else 1
    return matrix.nbytes / min(_seconds(read, passes) for read in readers for _ in range(4))


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second, in a large matrix product."""
    size, passes = (8192, 20) if device.type == "cuda" else (1024, 1)
    matrix = torch.randn((size, size), device=device).to(dtype)
    one = torch.ones((), device=device)

    def multiply() -> torch.Tensor:
        if dtype == torch.float8_e4m3fn:
            return torch._scaled_mm(matrix, matrix.T, one, one, out_dtype=torch.bfloat16)
        return matrix @ matrix.T

    return 2 * size**3 / min(_seconds(multiply, passes) for _ in range(4))


def _seconds(read: Callable[[], torch.Tensor], passes: int) -> float:
    began = time.perf_counter()
    for _ in range(passes):
        result = read()
    result.flatten()[0].item()
    return (time.perf_counter() - began) / passes
