"""What an op reads and writes, from its schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

from graphfence.compat import dispatch

# Their schemas do not say that they only look at a tensor's metadata, or return a view of it.
_NO_DATA = frozenset(
    [
        "_unsafe_view",
        "unsafe_split",
        "unsafe_split_with_sizes",
        "unsafe_chunk",
        "lift",
        "lift_fresh",
        "is_pinned",
        "is_same_size",
        "is_set_to",
        "is_contiguous",
        "size",
        "stride",
        "numel",
        "dim",
        "storage_offset",
        "result_type",
        "_has_compatible_shallow_copy_type",
        "_has_same_storage_numel",
        "_fused_sdp_choice",
        "view_as",
        "expand_as",
        "_reinterpret_tensor",
        "_alloc_from_pool",
        "_wrap_tensor_autograd",
        "_rendezvous",
        "get_remote_tensors",
        "broadcast_tensors",
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "is_complex",
        "is_floating_point",
    ]
)
# Their schemas do not say that they update a norm's running statistics: always, or on this flag.
_UPDATES_STATISTICS = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "cudnn_batch_norm": "training",
    "miopen_batch_norm": "training",
    "_batch_norm_impl_index": "training",
    "instance_norm": "use_input_stats",
    "batch_norm_update_stats": None,
    "batch_norm_gather_stats": None,
    "batch_norm_gather_stats_with_counts": None,
}
_SHAPE_ONLY = ("other", "the_template")
_SPECIAL = ("record_stream", "resize_", "resize_storage_bytes_", "set_", "wait_tensor")

Argument = tuple[int, str]


@dataclass(frozen=True, slots=True)
class Roles:
    """`kind`: an op that touches no data, one that is as its schema says, one whose body is
    watched as well, one whose body cannot be, or one that needs its own handling. `copies` is
    for a view op that may copy. `statistics` are written too, unless `training` is given as false.
    """

    name: str
    kind: Literal["nothing", "plain", "open", "closed", "special"]
    reads: tuple[Argument, ...] = ()
    writes: tuple[Argument, ...] = ()
    fresh: tuple[int, ...] = ()
    copies: bool = False
    non_blocking: Argument | None = None
    statistics: tuple[Argument, ...] = ()
    training: Argument | None = None


@cache
def roles(op: Any) -> Roles:
    if isinstance(op, dispatch.HigherOrderOperator):
        return Roles(op.name(), "closed")
    schema = dispatch.schema(op)
    namespace, _, name = schema.name.partition("::")
    if name in _SPECIAL:
        return Roles(name, "special")
    if namespace == "_c10d_functional" and name not in _NO_DATA:
        return Roles(name, "open")
    views = bool(schema.returns) and all(_aliases(result) for result in schema.returns)
    if (
        namespace in ("c10d", "prim", "profiler")
        or name in _NO_DATA
        or name.startswith(("sym_", "empty", "new_empty"))
        or torch.Tag.inplace_view in op.tags
        or (views and namespace == "aten" and not dispatch.is_composite(op))
    ):
        return Roles(name, "nothing")
    arguments = list(enumerate(schema.arguments))
    tensors = [(index, arg) for index, arg in arguments if "Tensor" in str(arg.type)]
    if namespace == "aten" and (name.endswith("_like") or name.startswith("new_")):
        tensors = tensors[1:]
    if name in ("type_as", "reshape_as", "to"):
        tensors = [(index, arg) for index, arg in tensors if arg.name not in _SHAPE_ONLY]
    by_name = {arg.name: (index, arg.name) for index, arg in arguments}
    updates = namespace == "aten" and name in _UPDATES_STATISTICS
    return Roles(
        name if namespace == "aten" else schema.name,
        "plain" if namespace in ("aten", "symm_mem", "inductor", "mkldnn", "mkl") else "open",
        reads=tuple((index, arg.name) for index, arg in tensors if not _written(arg)),
        writes=tuple((index, arg.name) for index, arg in tensors if _written(arg)),
        fresh=tuple(index for index, result in enumerate(schema.returns) if not _written(result)),
        copies=views or name in ("type_as", "dropout"),
        non_blocking=by_name.get("non_blocking"),
        statistics=(by_name["running_mean"], by_name["running_var"]) if updates else (),
        training=by_name.get(_UPDATES_STATISTICS.get(name)),
    )


def value_of(argument: Argument, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    index, name = argument
    return args[index] if index < len(args) else kwargs.get(name)


def _written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _aliases(argument: Any) -> bool:
    return argument.alias_info is not None and not argument.alias_info.is_write
