"""Follows the ops of an eager run: random draws, and what becomes of a module's output."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from graphfence.compat.dispatch import in_backward
from graphfence.compat.timing import collective_work, tree_leaves

# Ops through which a partial sum stays a partial sum, on its way to a collective.
_COPIES = frozenset({"clone", "copy_", "_to_copy"})
_LINEAR = _COPIES | {"add", "add_", "sub", "mul", "mul_", "div", "div_", "cat", "stack", "index"}
# Ops that accumulate, and whose rounding therefore depends on how the work is split or fused.
_PRODUCTS = (
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "mv",
    "addmv",
    "dot",
    "linear",
    "matmul",
    "convolution",
)
_NORMALIZING = (
    "native_layer_norm",
    "native_batch_norm",
    "native_group_norm",
    "_scaled_dot_product",
)
# Only perturbed in the backward pass: in the forward pass a sum may be a count.
_SUMS = ("sum", "mean", "embedding_dense_backward")
_DIGEST_ELEMENTS = 256


def _storage(tensor: Tensor) -> StorageWeakRef | None:
    """A key that keeps no memory alive, and that no later storage can be mistaken for."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return StorageWeakRef(tensor.untyped_storage()) if is_plain and not tensor.is_meta else None


def tensor_leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _name(op: Any) -> tuple[str, str]:
    namespace, _, name = op.name().partition("::")
    return namespace, name.partition(".")[0]


@dataclass(frozen=True, slots=True)
class _Origin:
    """The outputs that a storage's values come from. `on_reduced` is set for an unchanged copy."""

    times: frozenset[int]
    on_reduced: Callable[[Tensor], object] | None


class OutputTracker:
    """Tells a partial sum that the script goes on to all-reduce from one that it forgets.

    It also knows which buffers were given to an asynchronous collective. A module may return
    such a buffer for its caller to wait on, and it must not be sampled before the script uses it.
    """

    def __init__(self) -> None:
        self.communicated: set[int] = set()
        self._origins: dict[StorageWeakRef, _Origin] = {}
        self._in_flight: dict[StorageWeakRef, list[Callable[[], object]]] = {}

    def follow(
        self, output: Tensor, time: int, on_reduced: Callable[[Tensor], object] | None
    ) -> None:
        self._origins = {key: each for key, each in self._origins.items() if not key.expired()}
        if key := _storage(output):
            earlier = self._origins[key].times if key in self._origins else frozenset()
            self._origins[key] = _Origin(earlier | {time}, on_reduced)

    def when_ready(self, tensor: Tensor, read: Callable[[], object]) -> None:
        key = _storage(tensor)
        if key is not None and key in self._in_flight:
            self._in_flight[key].append(read)
        else:
            read()

    def read_pending(self) -> None:
        pending, self._in_flight = self._in_flight, {}
        for reads in pending.values():
            for read in reads:
                read()

    def before(self, op: Any, args: Any) -> None:
        if self._in_flight and not getattr(op, "is_view", False) and _name(op)[1] != "wait_tensor":
            self._read_in_flight(args)

    def _read_in_flight(self, args: Any) -> None:
        for key in filter(None, map(_storage, tensor_leaves(args))):
            for read in self._in_flight.pop(key, ()):
                read()

    def after(self, op: Any, args: Any, result: Any) -> None:
        namespace, name = _name(op)
        if name == "wait_tensor":
            self._read_in_flight(args)
        elif "c10d" in namespace and not name.startswith(("barrier", "_wrap")):
            self._after_collective(op, args, result)
        elif self._origins and not getattr(op, "is_view", False):
            self._propagate(name, args, result)

    def _sources(self, args: Any) -> list[_Origin]:
        keys = filter(None, map(_storage, tensor_leaves(args)))
        return [self._origins[key] for key in keys if key in self._origins]

    def _propagate(self, name: str, args: Any, result: Any) -> None:
        if not isinstance(result, Tensor) or not (sources := self._sources(args)):
            return
        if (key := _storage(result)) is None:
            return
        if name in _LINEAR:
            times = frozenset().union(*(source.times for source in sources))
            self._origins[key] = _Origin(times, sources[-1].on_reduced if name in _COPIES else None)
        elif name.endswith("_"):
            self._origins.pop(key, None)

    def _after_collective(self, op: Any, args: Any, result: Any) -> None:
        sources = self._sources(args)
        self.communicated.update(time for source in sources for time in source.times)
        work, is_async = collective_work(op, args, result)
        if is_async:
            self._in_flight = {k: v for k, v in self._in_flight.items() if not k.expired()}
            for key in filter(None, map(_storage, tensor_leaves(result))):
                self._in_flight.setdefault(key, [])
        elif _name(op)[1] == "allreduce_" and sources and sources[0].on_reduced:
            # The caller is about to wait for it anyway.
            if work is not None:
                work.wait()
            sources[0].on_reduced(args[0][0])


def drawn_numbers(op: Any, result: Any) -> tuple[str, int, str] | None:
    """If `op` is random: its name, how many numbers it drew, and a digest of the first ones."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return None
    name = _name(op)[1]
    # Attention and recurrent kernels have the tag for their dropout, which is turned off.
    if "attention" in name or "rnn" in name or not (drawn := tensor_leaves(result)):
        return None
    if _storage(drawn[0]) is None or (
        drawn[0].is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return None
    first = drawn[0].detach().flatten()[:_DIGEST_ELEMENTS].tolist()
    return name, drawn[0].numel(), hashlib.sha1(repr(first).encode()).hexdigest()


class Perturbation:
    """Adds errors like those of another order of summation to products, norms and sums."""

    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def apply(self, op: Any, result: Any) -> None:
        namespace, name = _name(op)
        accumulates = name.startswith(_PRODUCTS + _NORMALIZING) or (name in _SUMS and in_backward())
        if namespace != "aten" or not accumulates:
            return
        # A forward kernel's further results are statistics for its backward pass.
        for tensor in tensor_leaves(result)[: None if in_backward() else 1]:
            if tensor.is_floating_point() and _storage(tensor) is not None:
                tensor.copy_(tensor * (1 + self._noise(name, tensor)))

    def _noise(self, op_name: str, tensor: Tensor) -> Tensor:
        device = tensor.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        size = torch.finfo(tensor.dtype).eps
        if tensor.dtype == torch.float32 and device.type == "cuda" and _uses_tf32(op_name):
            size = torch.finfo(torch.float16).eps
        elif tensor.dtype == wide:
            # Far above real rounding, and still below the dtype's tolerance. A ReLU or a maximum
            # that rounding could flip in another run is then all but certain to flip in this one.
            size *= 64
        noise = torch.empty(tensor.shape, dtype=wide, device=device)
        return noise.uniform_(-size, size, generator=self._generators[device])


def _uses_tf32(op_name: str) -> bool:
    """TF32 has the mantissa of float16. cuDNN's convolutions use it by default."""
    backends: Any = torch.backends
    settings = backends.cudnn.conv if op_name.startswith("convolution") else backends.cuda.matmul
    return settings.fp32_precision == "tf32"
