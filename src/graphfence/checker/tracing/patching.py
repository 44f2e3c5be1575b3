"""Patches that undo themselves."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from graphfence.compat.cpython import assign_until
from graphfence.compat.dispatch import hide_from_dynamo
from graphfence.compat.hooks import MissingHookError, hook
from graphfence.distributed.launch.importing import when_imported

Around = Callable[..., Any]


class Patches(ExitStack):
    def __init__(self, on_missing: Callable[[str], None]) -> None:
        super().__init__()
        self._on_missing = on_missing

    def set(self, owner: Any, name: str, value: object) -> None:
        assign_until(self, owner, name, value)

    def around(self, owner: Any, name: str, tap: Around) -> None:
        """Calls of `owner.name(*args)` become `tap(original, *args)`."""
        original = getattr(owner, name)
        bound = isinstance(inspect.getattr_static(owner, name), classmethod | staticmethod)
        # A finalizer may take a lock after the modules that its tap needs have been emptied.
        is_finalizing = sys.is_finalizing

        @functools.wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if is_finalizing():
                return original(*args, **kwargs)
            return tap(original, *args, **kwargs)

        hide_from_dynamo(tapped)
        self.set(owner, name, staticmethod(tapped) if bound else tapped)

    def around_hook(self, name: str, tap: Around, then: Callable[[], None] | None = None) -> None:
        """`around` for `module:Class.method`, once the program has imported that module."""
        owner, _, method = name.rpartition(".")

        def patch() -> None:
            try:
                hook(name)
                self.around(hook(owner), method, tap)
                if then is not None:
                    then()
            except MissingHookError as error:
                self._on_missing(str(error))

        self.enter_context(when_imported(name.partition(":")[0], patch))


def hidden(function: Around) -> Around:
    """Hides from Dynamo a closure that PyTorch calls back."""
    hide_from_dynamo(function)
    return function


def hide_taps_from_dynamo() -> None:
    """Keeps a tap that runs after a graph break from being compiled as part of the program."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            owners = [module, *(v for v in vars(module).values() if inspect.isclass(v))]
            for value in (value for owner in owners for value in list(vars(owner).values())):
                if inspect.isfunction(value) and value.__module__ == name:
                    hide_from_dynamo(value)
