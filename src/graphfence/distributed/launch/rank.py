"""What runs inside a launched rank.

torch is imported late, so that a rank is tied to its parent's life before that slow import.
"""

import ctypes
import gc
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from graphfence.errors import GraphfenceError, InputError
from graphfence.garbage import collector_paused

if TYPE_CHECKING:
    from torch.distributed import Store

PARENT_VARIABLE = "GRAPHFENCE_PARENT"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, slots=True)
class Raised:
    """The exception that ended a rank, as the rank reported it to its parent."""

    at: float
    summary: str
    traceback: str
    bad_input: bool
    class_name: str = ""


def _raised_key(rank: int) -> str:
    return f"graphfence/raised/{rank}"


def raised_by(rank: int, store: "Store") -> Raised | None:
    key = _raised_key(rank)
    return Raised(**json.loads(store.get(key))) if store.check([key]) else None


def is_rank() -> bool:
    """Whether this process is a rank of a job that torchrun or `Ranks` started."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def job_store() -> "Store":
    """A new client of the store that torchrun's agent, or our parent, serves."""
    from torch.distributed import TCPStore

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(address, port, is_master=False, timeout=timedelta(seconds=30))


def share_gpus() -> bool:
    """Lets ranks that outnumber the GPUs share them, and says whether they do."""
    import torch

    if not 0 < torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        return False
    one_host = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
    pose_as_a_host(int(os.environ["RANK"]), one_host)
    return True


def pose_as_a_host(rank: int, one_host: bool) -> None:
    """NCCL refuses two ranks on one device of one host, so each poses as a host of its own."""
    os.environ.setdefault("NCCL_HOSTID", f"rank{rank}")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


@contextmanager
def supervised() -> Iterator[None]:
    """Wraps the life of a rank that `Ranks` started.

    The rank dies with its parent. An exception goes to the parent, which shows only the first
    rank's, and the rank then leaves without a teardown that could block on its peers.
    """
    _die_with_parent()
    try:
        yield
    except Exception as error:
        bad_input = isinstance(error, InputError)
        ours = isinstance(error, GraphfenceError)
        summary = str(error) if ours else f"{type(error).__name__}: {error}"
        kind = type(error).__name__
        raised = Raised(time.time(), summary, traceback.format_exc(), bad_input, class_name=kind)
        job_store().set(_raised_key(int(os.environ["RANK"])), json.dumps(asdict(raised)))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Hides the imported objects from the garbage collector. Use it only in our own processes.

    The collector would otherwise walk PyTorch's objects many times without freeing any: while they
    are created, during compilation and at exit.
    """
    with collector_paused():
        try:
            yield
        finally:
            gc.freeze()


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[PARENT_VARIABLE]):
        os._exit(1)
