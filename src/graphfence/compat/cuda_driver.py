"""What NVIDIA's driver knows, and PyTorch has no function for."""

import ctypes

_NATIVE_ATOMIC_SUPPORTED = 3  # of CUdevice_P2PAttribute


def has_native_atomics(device: int, peer: int) -> bool:
    """Whether one GPU's atomics work on another's memory. Raises OSError with no such driver."""
    driver = ctypes.CDLL("libcuda.so.1")
    source, target, answer = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.pointer(source), device)
        or driver.cuDeviceGet(ctypes.pointer(target), peer)
        or driver.cuDeviceGetP2PAttribute(
            ctypes.pointer(answer), _NATIVE_ATOMIC_SUPPORTED, source, target
        )
    )
    if status:
        raise OSError(f"the CUDA driver answered with error {status}")
    return bool(answer.value)
