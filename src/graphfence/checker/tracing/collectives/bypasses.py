"""The tap on collectives that pass by c10d's ops. Their use leaves a run with no verdict."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.cuda import nccl

from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing.frames import kind_of
from graphfence.checker.tracing.patching import Patches, hidden
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import groups


def tap_bypasses(tracer: Tracer, patches: Patches) -> None:
    def direct(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        local, orderings = tracer.local, tracer.local.orderings
        if local.launching or not tracer.active:
            return original(owner, *args, **kwargs)
        what = f"{type(owner).__name__}.{original.__name__}"
        if isinstance(owner, groups.Backend):
            # First, since nothing would tell that it hangs.
            tracer.blind(
                f"{what} at {place(tracer.locate())}, on a back end with no process group",
                "make the group with new_group, and call torch.distributed's functions on it",
            )
            return original(owner, *args, **kwargs)
        result = original(owner, *args, **kwargs)
        if local.orderings == orderings:
            tracer.blind(
                f"{what} at {place(tracer.locate())}, on a process group written in Python",
                "check the program on Gloo or NCCL",
            )
        return result

    def raw_nccl(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # With no communicator it stays among the devices of this process.
        if inspect.signature(original).bind(*args, **kwargs).arguments.get("comms") is not None:
            what = f"torch.cuda.nccl.{original.__name__} at {place(tracer.locate())}"
            tracer.blind(f"{what}, with no process group", "call torch.distributed's functions")
        return original(*args, **kwargs)

    def peers_memory(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_back
        if caller is not None and kind_of(caller.f_code.co_filename) != "base":
            tracer.blind(
                f"what is done with the symmetric memory taken at {place(tracer.locate())}",
                "check the program with torch.distributed's own collectives in its place",
            )
        return original(*args, **kwargs)

    def window(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tracer.blind(
            f"the one-sided transfers through the window made at {place(tracer.locate())}",
            "check the program with torch.distributed's own collectives in their place",
        )
        return original(*args, **kwargs)

    def tap(cls: type) -> None:
        for name in groups.LAUNCH_METHODS:
            if callable(vars(cls).get(name)):
                patches.around(cls, name, direct)

    def tap_subclass(cls: type, **kwargs: Any) -> None:
        super(dist.ProcessGroup, cls).__init_subclass__(**kwargs)  # type: ignore[misc]
        tap(cls)

    for cls in {groups.Backend, *_subclasses(groups.Backend), *_subclasses(dist.ProcessGroup)}:
        tap(cls)
    for name in ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter"):
        patches.around(nccl, name, raw_nccl)
    for cls in (groups.Backend, dist.ProcessGroup):
        if hasattr(cls, "new_window"):
            patches.around(cls, "new_window", window)
    for name in groups.PEERS_MEMORY:
        patches.around(groups.SymmetricMemory, name, peers_memory)
    patches.set(dist.ProcessGroup, "__init_subclass__", classmethod(hidden(tap_subclass)))


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
