"""What each c10d op reads and writes, which the ops' schemas do not say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist

from graphfence.checker.tracing.tensors import describe, tensors_in


@dataclass(frozen=True, slots=True)
class Spec:
    """Describes one op by the names of its arguments.

    All members must agree on the shapes of `agreed`. Gloo treats the tensors in `dense` as unbroken
    runs of bytes, and those in `alike` as having the output's memory order. It copies all others,
    and NCCL refuses the views that it cannot handle.
    """

    name: str
    reads: str = ""
    writes: str = ""
    agreed: str = ""
    dense: tuple[str, ...] = ()
    alike: str = ""


_OUTS, _INS, _OUT, _IN = "output_tensors", "input_tensors", "output_tensor", "input_tensor"
SPECS = {
    "allreduce_": Spec("all_reduce", "", "tensors", "tensors", dense=("tensors",)),
    "allreduce_coalesced_": Spec("all_reduce", "", "tensors", "tensors"),
    "broadcast_": Spec("broadcast", "", "tensors", "tensors", dense=("tensors",)),
    "reduce_": Spec("reduce", "", "tensors", "tensors", dense=("tensors",)),
    "allgather_": Spec("all_gather", _INS, _OUTS, _OUTS),
    "_allgather_base_": Spec("all_gather_into_tensor", _IN, _OUT, _IN),
    "allgather_coalesced_": Spec("all_gather", "input_list", "output_lists", "input_list"),
    "allgather_into_tensor_coalesced_": Spec(
        "all_gather_into_tensor", "inputs", "outputs", "inputs"
    ),
    "reduce_scatter_": Spec("reduce_scatter", _INS, _OUTS, _INS, dense=(_OUTS,), alike=_INS),
    "_reduce_scatter_base_": Spec("reduce_scatter_tensor", _IN, _OUT, _OUT),
    "reduce_scatter_tensor_coalesced_": Spec(
        "reduce_scatter_tensor", "inputs", "outputs", "outputs"
    ),
    "gather_": Spec("gather", _INS, _OUTS, _INS),
    "scatter_": Spec("scatter", _INS, _OUTS, _OUTS, dense=(_OUTS, _INS), alike=_INS),
    "alltoall_": Spec("all_to_all", _INS, _OUTS),
    "alltoall_base_": Spec(
        "all_to_all_single", "input", "output", dense=("output",), alike="input"
    ),
    "send": Spec("send", "tensors", "", dense=("tensors",)),
    "recv_": Spec("recv", "", "tensors", dense=("tensors",)),
    "recv_any_source_": Spec("recv", "", "tensors", dense=("tensors",)),
    "barrier": Spec("barrier"),
    "monitored_barrier_": Spec("monitored_barrier"),
}
# Only newer releases of PyTorch have this op. Ranks other than the root pass an empty output.
if hasattr(torch.ops.c10d, "gather_into_tensor_"):
    SPECS["gather_into_tensor_"] = Spec("gather_into_tensor", _IN, _OUT, _IN)
_REDUCTIONS = {
    kind.value: name.lower() for name, kind in dist.ReduceOp.RedOpType.__members__.items()
}


def buffers(
    spec: Spec, given: Mapping[str, Any], group_rank: int, backend: str
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """What the collective reads, and what it writes, on this rank."""
    reads, writes = (tensors_in([given.get(name)]) for name in (spec.reads, spec.writes))
    is_root = given.get("root_rank") == group_rank
    # Gloo reduces in the buffers of all ranks; NCCL only writes the root's.
    only_reads = {"broadcast": is_root, "reduce": not is_root and backend != "gloo"}
    return (writes, []) if only_reads.get(spec.name) else (reads, writes)


def misread(spec: Spec, given: Mapping[str, Any]) -> torch.Tensor | None:
    """Returns a view whose elements the backend would look for in the wrong place."""
    dense = _strided([given[name] for name in spec.dense])
    wrong = [tensor for tensor in dense if not _is_dense(tensor)]
    for tensor in _strided(given.get(spec.alike)):
        if _layout(tensor) != _layout(dense[0]):
            wrong.append(dense[0] if tensor.is_contiguous() else tensor)
    return next(iter(wrong), None)


def expanded(spec: Spec, given: Mapping[str, Any]) -> torch.Tensor | None:
    """An output with several elements at one address."""
    for tensor in _strided(given.get(spec.writes) if spec.reads else None):
        if any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            return tensor if tensor.numel() else None
    return None


def terms(spec: Spec, given: Mapping[str, Any], members: Sequence[int]) -> dict[str, Any]:
    """The fields of a Call that say what the members have to agree on."""
    tensors = tensors_in([given.get(spec.agreed or spec.reads or spec.writes)])
    fields = _worded(
        spec.name,
        tuple((tensor.dtype, tensor.shape) for tensor in tensors),
        _REDUCTIONS[given["reduce_op"].op()] if "reduce_op" in given else "",
        f"root {members[given['root_rank']]}" if "root_rank" in given else "",
    ).copy()
    fields["layout"] = "".join(_layout(t) for name in spec.dense[:1] for t in _strided(given[name]))
    if spec.name in ("send", "recv"):
        peer = given.get("dst", given.get("src"))
        fields["peer"] = None if peer is None else members[peer]
    elif spec.name.startswith("all_to_all"):
        fields["sends"] = _splits(given, spec.reads, len(members))
        fields["recvs"] = _splits(given, spec.writes, len(members))
    return fields


@lru_cache(maxsize=4096)
def _worded(
    name: str, tensors: tuple[tuple[torch.dtype, torch.Size], ...], reduced: str, root: str
) -> dict[str, Any]:
    options = ", ".join(filter(None, (reduced, root)))
    title = name + (f"({options})" if options else "")
    shapes = list(dict.fromkeys(describe(*tensor) for tensor in tensors))
    several = f"{len(tensors)} tensors, " * (len(tensors) > 1)
    form, size = f"{title} {[describe(t, _squeezed(shape)) for t, shape in tensors]}", "shape"
    sizes: list[Any] = [_squeezed(shape) for _, shape in tensors]
    if name in ("send", "recv"):
        sizes = [shape.numel() for _, shape in tensors]
        form, size = str([describe(t, [shape.numel()]) for t, shape in tensors]), "message"
    elif name.startswith("all_to_all"):
        form, sizes = f"{title} {tensors[0][0]}", []
    parts = {
        "reduction": reduced,
        "root": root,
        "dtype": " ".join(dict.fromkeys(str(dtype) for dtype, _ in tensors)),
        "count": str(len(tensors)),
        size: str(crc32(repr(sizes).encode())) if sizes else "",
    }
    return {
        "name": name,
        "shown": f"{title} of {several}{', '.join(shapes[:4])}" if tensors else title,
        "form": form,
        "terms": tuple(part for part in parts.items() if part[1]),
    }


def reduction(given: Any) -> str:
    """The name of what Python calls a ReduceOp, which may be one of two classes."""
    return _REDUCTIONS[getattr(given, "op", given).value]


def _splits(given: Mapping[str, Any], name: str, size: int) -> tuple[int, ...]:
    value = given[name]
    if isinstance(value, list):
        return tuple(tensor.numel() for tensor in value)
    rows = given[f"{name}_split_sizes"]
    return tuple(n * prod(value.shape[1:]) for n in rows) or (value.numel() // size,) * size


def _strided(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in([value]) if tensor.layout is torch.strided]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    expected = 1
    for dim in reversed(_memory_order(tensor)):
        if tensor.size(dim) != 1 and tensor.stride(dim) != expected:
            return tensor.numel() == 0
        expected *= tensor.size(dim)
    return True


def _layout(tensor: torch.Tensor) -> str:
    """Empty for row-major order, and for a view with gaps, which is a finding of its own."""
    if tensor.is_contiguous() or not _is_dense(tensor):
        return ""
    return f"strides {[s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n != 1]}"
