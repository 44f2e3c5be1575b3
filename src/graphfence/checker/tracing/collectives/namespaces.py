"""Every op of PyTorch's collective namespaces, by what the checker makes of it."""

import re
from typing import Literal

from graphfence.checker.tracing.collectives.c10d_ops import SPECS

# An op is a launch that is tapped itself, has a body whose launches are, is a collective that runs
# as a kernel of its stream, moves nothing between ranks, or is beyond the checker.
Kind = Literal["launch", "body", "kernel", "local", "unseen"]

_FUNCTIONAL = """all_reduce all_reduce_coalesced all_gather_into_tensor broadcast all_to_all_single
    all_gather_into_tensor_coalesced reduce_scatter_tensor reduce_scatter_tensor_coalesced isend
    irecv batch_p2p_ops wait_tensor wait_tensors reduce gather scatter"""
_IN_PLACE = """all_reduce_ all_reduce_coalesced_ broadcast_ all_gather_into_tensor_out
    reduce_scatter_tensor_out"""
_NAMES: dict[str, dict[Kind, str]] = {
    "c10d": {"launch": " ".join(SPECS), "local": "check_for_nan"},
    "_c10d_functional": {"body": f"{_FUNCTIONAL} {_IN_PLACE}", "local": "_wrap_tensor_autograd"},
    "c10d_functional": {"body": _FUNCTIONAL},
    "_c10d_functional_autograd": {
        "body": "all_to_all_single all_gather_into_tensor reduce_scatter_tensor"
    },
    "_dtensor": {"body": "shard_dim_alltoall", "local": "mesh_get_process_group"},
    "symm_mem": {
        "kernel": """one_shot_all_reduce one_shot_all_reduce_out one_shot_all_reduce_copy
            one_shot_all_reduce_copy_out two_shot_all_reduce_ two_shot_all_reduce_out
            multimem_all_reduce_ multimem_one_shot_all_reduce multimem_one_shot_all_reduce_out
            multimem_one_shot_reduce_out multimem_all_gather_out reduce_scatter_out
            nccl_reduce_scatter_offset nvshmem_all_to_all nvshmem_broadcast all_to_all_vdev
            all_to_all_vdev_2d all_to_all_vdev_2d_offset tile_reduce multi_root_tile_reduce
            fused_all_gather_matmul fused_all_gather_scaled_matmul fused_matmul_reduce_scatter
            fused_scaled_matmul_reduce_scatter nccl_all_to_all_nd""",
        "local": "_rendezvous _async_input_mm memset32_",
        # These reach into a peer's memory, signal to it, or end on a stream of their own.
        "unseen": """get_remote_tensors stream_write_value32_ _barrier nccl_get nccl_put
            nccl_put_signal nccl_put_with_signal nccl_wait_signal nccl_wait_for_signal nvshmem_get
            nvshmem_put nvshmem_put_with_signal nvshmem_wait_for_signal _low_contention_all_gather
            _low_contention_reduce_scatter nccl_get_out nvshmem_get_out memcpy_to_multicast_
            _low_contention_all_gather_ce_multicast _low_contention_all_gather_ce_multicast_out""",
    },
}
KINDS: dict[str, Kind] = {
    f"{namespace}::{name}": kind
    for namespace, kinds in _NAMES.items()
    for kind, names in kinds.items()
    for name in names.split()
}
_COLLECTIVE = re.compile(r"(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)(_|_out)?$")


def kind_of_op(name: str) -> Kind | None:
    """Nothing for an op of any other namespace."""
    namespace = name.partition("::")[0]
    return KINDS.get(name, "unseen") if namespace in _NAMES or "c10d" in namespace else None


def sounds_collective(name: str) -> bool:
    return _COLLECTIVE.search(name) is not None
