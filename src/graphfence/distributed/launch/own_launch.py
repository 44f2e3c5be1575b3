"""For scripts that were not written for a launcher, and would wait for a store that never comes."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from graphfence.compat import groups
from graphfence.errors import InputError

STARTS_ITS_RANKS = "this script starts its own ranks"
_AGENT_SERVES = "TORCHELASTIC_USE_AGENT_STORE"


class StartsItsRanksError(InputError):
    """The script spawns its own ranks, and so has to run once and not on each of ours."""


def serve_own_ports(our_port: int) -> None:
    """Stays in place: the process ends with the program."""

    def make_store(original: Callable[..., Any], host: str, port: int, *args: Any) -> Any:
        if port != our_port:
            # The script names a port of its own, which its rank 0 then has to serve.
            os.environ.pop(_AGENT_SERVES, None)
        return original(host, port, *args)

    _wrap(*groups.MAKE_STORE, make_store)


def refuse_own_ranks() -> None:
    """Each of our ranks would start them all, on one port. The command then starts just one."""
    pid = os.getpid()

    def spawn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized() and os.getpid() == pid:
            raise StartsItsRanksError(STARTS_ITS_RANKS)
        return original(*args, **kwargs)

    _wrap(*groups.START_PROCESSES, spawn)
    _wrap(torch.multiprocessing, "start_processes", spawn)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of `owner.name(*args)` become `wrapper(original, *args)`."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(functools.partial(wrapper, original)))
