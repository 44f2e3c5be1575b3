"""What an op reads and writes, from its schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from graphfence.checker.tracing.collectives.namespaces import kind_of_op, sounds_collective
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
# Their results hold values of their first argument, and may be mistaken for views of it.
_DUPLICATES = frozenset(
    [
        *("_to_copy", "to", "type_as", "_pin_memory", "pin_memory", "clone", "contiguous"),
        *("reshape", "flatten", "ravel", "index", "index_select", "masked_select", "gather"),
        *("cat", "stack", "flatten_dense_tensors", "constant_pad_nd", "pad", "copy_"),
    ]
)
_SHAPE_ONLY = ("other", "the_template")
_OWN = ("aten", "prims", "inductor", "mkldnn", "mkl")
_SPECIAL = (
    "record_stream",
    "resize_",
    "resize_storage_bytes_",
    "set_",
    "wait_tensor",
    "wait_tensors",
)

Argument = tuple[int, str]


@dataclass(frozen=True, slots=True)
class Roles:
    """What an op does with its arguments.

    `kind` is `nothing` for an op that touches no data, `plain` for one that does what its schema
    says, `open` if its body is watched too, `closed` if its body cannot be, `special` if it has its
    own handling, `symmetric` for a collective that is a kernel, and `unseen` for one that we cannot
    follow.

    `copies` marks a view op that may copy. `statistics` are written as well, unless the `training`
    argument is false. A C++ op that `may_communicate` is taken for an unseen collective if it shows
    no launch.
    """

    name: str
    kind: Literal["nothing", "plain", "open", "closed", "special", "symmetric", "unseen"]
    run: Callable[..., Any]
    reads: tuple[Argument, ...] = ()
    writes: tuple[Argument, ...] = ()
    fresh: tuple[int, ...] = ()
    copies: bool = False
    non_blocking: Argument | None = None
    statistics: tuple[Argument, ...] = ()
    training: Argument | None = None
    duplicates: bool = False
    may_communicate: bool = False


# By identity, since an op's own hash is Python's to compute. Each entry holds its op.
_known: dict[int, tuple[Roles, Any]] = {}


def roles(op: Any) -> Roles:
    try:
        return _known[id(op)][0]
    except KeyError:
        return _known.setdefault(id(op), (_read_schema(op), op))[0]


def _read_schema(op: Any) -> Roles:
    if isinstance(op, dispatch.HigherOrderOperator):
        return Roles(op.name(), "closed", op)
    schema = dispatch.schema(op)
    namespace, _, name = schema.name.partition("::")
    run = dispatch.direct_call(op) if namespace in ("aten", "c10d", "_c10d_functional") else op
    collective = kind_of_op(schema.name)
    if collective == "unseen":
        return Roles(schema.name, "unseen", run)
    if name in _SPECIAL and (collective or namespace in ("aten", "inductor")):
        return Roles(name, "special", run)
    if namespace == "_c10d_functional" and name not in _NO_DATA:
        return Roles(name, "open", run)
    views = bool(schema.returns) and all(_aliases(result) for result in schema.returns)
    if (
        namespace in ("c10d", "prim", "profiler")
        or (name in _NO_DATA and (collective or namespace in _OWN))
        or (name.startswith(("sym_", "empty", "new_empty")) and namespace in _OWN)
        or torch.Tag.inplace_view in op.tags
        or (views and namespace == "aten" and not dispatch.is_composite(op))
    ):
        return Roles(name, "nothing", run)
    arguments = list(enumerate(schema.arguments))
    tensors = [(index, arg) for index, arg in arguments if "Tensor" in str(arg.type)]
    if namespace == "aten" and (name.endswith("_like") or name.startswith("new_")):
        tensors = tensors[1:]
    if name in ("type_as", "reshape_as", "to"):
        tensors = [(index, arg) for index, arg in tensors if arg.name not in _SHAPE_ONLY]
    by_name = {arg.name: (index, arg.name) for index, arg in arguments}
    updates = namespace == "aten" and name in _UPDATES_STATISTICS
    is_plain = namespace in ("aten", "symm_mem", "inductor", "mkldnn", "mkl")
    takes_group = any("ProcessGroup" in str(arg.type) for _, arg in arguments)
    return Roles(
        name if namespace == "aten" else schema.name,
        "symmetric" if collective == "kernel" else "plain" if is_plain else "open",
        run,
        reads=tuple((index, arg.name) for index, arg in tensors if not _written(arg)),
        writes=tuple((index, arg.name) for index, arg in tensors if _written(arg)),
        fresh=tuple(index for index, result in enumerate(schema.returns) if not _written(result)),
        copies=views or name in ("type_as", "dropout"),
        non_blocking=by_name.get("non_blocking"),
        statistics=(by_name["running_mean"], by_name["running_var"]) if updates else (),
        training=by_name.get(_UPDATES_STATISTICS.get(name)),
        duplicates=namespace == "aten" and name in _DUPLICATES,
        may_communicate=not (is_plain or collective)
        and (takes_group or sounds_collective(name))
        and not dispatch.is_written_in_python(schema.name),
    )


def value_of(argument: Argument, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    index, name = argument
    return args[index] if index < len(args) else kwargs.get(name)


def _written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _aliases(argument: Any) -> bool:
    return argument.alias_info is not None and not argument.alias_info.is_write
