"""The private parts of DTensor and FSDP that the checker's taps need."""

from types import FrameType
from typing import Any

from graphfence.compat.cpython import local_variables

# Replaces `op_info.local_args` by redistributed copies, before DTensor runs the op on them.
REDISTRIBUTE_ARGUMENTS = "torch.distributed.tensor._dispatch:OpDispatcher.redistribute_local_args"

_FSDP = "torch.distributed.fsdp"
_PARAMETER_GROUP = f"{_FSDP}._fully_shard._fsdp_param_group:FSDPParamGroup"
MAKE_PARAMETER_GROUP = f"{_PARAMETER_GROUP}.__init__"
# The functions in which FSDP launches for one module, each with the variable that stands for it.
FSDP_LAUNCHERS = {
    f"{_PARAMETER_GROUP}.unshard": "self",
    f"{_PARAMETER_GROUP}.post_backward": "self",
    f"{_FSDP}._flat_param:FlatParamHandle._all_gather_flat_param": "self",
    f"{_FSDP}._runtime_utils:_reduce_grad": "handle",
    f"{_FSDP}._runtime_utils:_reduce_grad_no_shard": "handle",
}
FSDP_FUNCTIONS = frozenset(name.replace(":", ".").rpartition(".")[2] for name in FSDP_LAUNCHERS)


def fsdp_unit(frame: FrameType | None) -> Any:
    """Returns FSDP2's parameter group, or FSDP1's handle, that the innermost launcher works for."""
    while frame is not None:
        if frame.f_code.co_name in FSDP_FUNCTIONS:
            name = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"
            if name in FSDP_LAUNCHERS:
                return local_variables(frame)[FSDP_LAUNCHERS[name]]
        frame = frame.f_back
    return None


def fsdp_name(unit: Any) -> str:
    """The module's path under its root in FSDP2, or its number in FSDP1. A root's path is empty."""
    if hasattr(unit, "_handle_index"):
        return f"{type(unit._fully_sharded_module).__name__} {unit._handle_index}"
    return unit._module_fqn or ""


def fsdp_process_group(parameter_group: Any) -> Any:
    mesh = parameter_group.mesh_info
    return getattr(mesh, "shard_process_group", None) or mesh.replicate_process_group
