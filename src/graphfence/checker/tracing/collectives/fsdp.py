"""Names the module that FSDP launches a collective for.

Layers of one size have collectives of one size. So when ranks run different layers, FSDP gathers
shards of different layers into one weight, and only the modules' names show it.
"""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from graphfence.checker.analysis.findings import Location
from graphfence.checker.tracing.patching import Patches
from graphfence.compat import sharded


class ShardedModules:
    def __init__(self) -> None:
        # A root module has no path, so it is known by its turn among its process group's modules.
        self._turns: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.around_hook(sharded.MAKE_PARAMETER_GROUP, self._number)

    def launching_for(self, location: Location) -> str:
        """Returns the name of the module that the current launch is for, if FSDP makes it."""
        if not any(frame.function in sharded.FSDP_FUNCTIONS for frame in location.stack):
            return ""
        if (unit := sharded.fsdp_unit(sys._getframe())) is None:
            return ""
        if name := sharded.fsdp_name(unit):
            return name
        turn = self._turns.get(unit)
        return "the root module" if turn is None else f"the root module of fully_shard call {turn}"

    def _number(self, original: Callable[..., None], unit: Any, *args: Any, **kwargs: Any) -> None:
        original(unit, *args, **kwargs)
        group = sharded.fsdp_process_group(unit)
        self._turns[unit] = self._counts[group] = self._counts.get(group, 0) + 1
