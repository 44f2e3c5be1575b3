"""The tap on the copies that DTensor makes of a shard, to serve a view or an in-place op."""

from collections.abc import Callable
from typing import Any

import torch

from graphfence.checker.analysis import events as ev
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tensors import has_bytes, is_plain
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import dispatch, sharded


def tap_dtensors(tracer: Tracer, patches: Patches) -> None:
    def redistribute(original: Callable[..., None], info: Any, wanted: Any, *args: Any) -> None:
        is_checked = tracer.active and not (tracer.idle or tracer.local.muted)
        if not is_checked or dispatch.is_compiling() or not _aliases_first_argument(wanted.op):
            return original(info, wanted, *args)
        if (local := _real_tensor(info.local_args[0])) is None:
            return original(info, wanted, *args)
        location, copy = tracer.locate(), None
        shard = tracer.storages.use(local, False, location).allocation
        tracer.post(ev.Gathering(shard))
        try:
            original(info, wanted, *args)
            gathered = _real_tensor(info.local_args[0])
            if gathered is not None and gathered.untyped_storage() is not local.untyped_storage():
                copy = tracer.storages.use(gathered, False, location)
        finally:
            name = dispatch.schema(wanted.op).name.partition("::")[2]
            tracer.emit(ev.Gathered(tracer.thread(), op=name, shard=shard, copy=copy))

    patches.around_hook(sharded.REDISTRIBUTE_ARGUMENTS, redistribute)


def _aliases_first_argument(op: Any) -> bool:
    arguments = dispatch.schema(op).arguments
    return bool(arguments) and arguments[0].alias_info is not None


def _real_tensor(value: Any) -> torch.Tensor | None:
    """Returns the plain tensor, unwrapped from a collective's lazy result, if there is one."""
    if isinstance(value, torch.Tensor):
        tensor = getattr(value, "elem", value)
        if is_plain(tensor) and has_bytes(tensor):
            return tensor
    return None
