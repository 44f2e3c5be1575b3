"""For scripts that were not written for a launcher, and would wait for a store that never comes."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from graphfence.checker.tracing.patching import Patches
from graphfence.compat import groups
from graphfence.errors import InputError

_AGENT_SERVES = "TORCHELASTIC_USE_AGENT_STORE"


def guard_own_launch(our_port: int) -> None:
    """Stays in place: the process ends with the program."""

    def make_store(original: Callable[..., Any], host: str, port: int, *args: Any) -> Any:
        if port != our_port:
            # The script names a port of its own, which its rank 0 then has to serve.
            os.environ.pop(_AGENT_SERVES, None)
        return original(host, port, *args)

    def spawn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized():
            raise InputError(
                "this script starts its own ranks with torch.multiprocessing, which graphfence "
                "check cannot follow: put `with graphfence.checking():` in the function it starts"
            )
        return original(*args, **kwargs)

    patches = Patches(on_missing=sys.exit)
    patches.around(*groups.MAKE_STORE, make_store)
    patches.around(*groups.START_PROCESSES, spawn)
