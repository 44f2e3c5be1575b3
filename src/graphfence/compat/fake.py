"""Runs a rank with no memory, peers or kernels. None of it has a public spelling.

`tests/compat/test_fake.py` is the canary.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from graphfence.compat.hooks import hook


@contextmanager
def fake_rank(rank: int, ranks: int) -> Iterator[None]:
    """New tensors have no memory, and the default group has `ranks` members that do not exist."""
    # Importing this module also registers the backend.
    store = hook("torch.testing._internal.distributed.fake_pg:FakeStore")()
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=store)
    try:
        with hook("torch._subclasses:FakeTensorMode")():
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def unbuilt_kernels() -> Iterator[None]:
    """Inductor's modules run on fake tensors: their C++ kernels are not built, and do nothing."""
    cache = hook("torch._inductor.codecache:PyCodeCache")
    builder = hook("torch._inductor.async_compile:AsyncCompile")
    load = cache.load_by_key_path

    def load_fake(*args: Any, **kwargs: Any) -> Any:
        module = load(*args, **kwargs)
        # The stock ones are C++ that bypasses the dispatcher.
        module.empty_strided_cpu, module.reinterpret_tensor = _allocate, _reinterpret
        return module

    def forget() -> None:
        torch.compiler.reset()
        cache.cache_clear()

    # A module that is loaded already would keep its real kernels, and later its fake ones.
    forget()
    try:
        with (
            mock.patch.object(builder, "cpp_pybinding", _no_kernel),
            mock.patch.object(cache, "load_by_key_path", staticmethod(load_fake)),
            hook("torch._inductor:config").patch({"cpp.vec_isa_ok": True, "compile_threads": 1}),
        ):
            yield
    finally:
        forget()


def _no_kernel(*_: object) -> Callable[..., None]:
    return lambda *_: None


def _allocate(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype)


def _reinterpret(base: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(sizes, strides, base.storage_offset() + offset)
