"""Makes Triton find a kernel in its cache on disk, whatever was launched before it."""

import sys

from triton import JITFunction


def settle_cache_keys(package: str) -> None:
    """Computes the key of each kernel that the `package` has imported, always in the same order.

    Triton's key for a kernel includes the constants of the functions that it calls, but only of
    those whose own keys it already has. So if a process began with another kind of request than
    the last process did, it would compile many of the same kernels again.
    """
    for name in sorted(name for name in list(sys.modules) if name.startswith(package)):
        for value in vars(sys.modules[name]).values():
            if isinstance(value, JITFunction):
                hash(value)
