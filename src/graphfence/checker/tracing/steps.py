"""The tap on optimizer steps. One that runs inside another's step is part of that step."""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from graphfence.checker.tracing.patching import Patches, hidden
from graphfence.checker.tracing.tracer import Tracer


class _Local(threading.local):
    outermost: FrameType | None = None


def tap_steps(tracer: Tracer, patches: Patches, then: Callable[[], None]) -> None:
    """`then` runs after the tracer's own listeners."""
    local = _Local()
    steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def before(optimizer: Optimizer, *_: Any) -> None:
        # By frames and not by a count, which a step that raises would leave wrong.
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not local.outermost:
            frame = frame.f_back
        if frame is None and tracer.active:
            local.outermost = sys._getframe(1)
            for listener in tracer.before_step:
                listener(optimizer)

    def after(optimizer: Optimizer, *_: Any) -> None:
        if sys._getframe(1) is not local.outermost:
            return
        local.outermost = None
        steps[optimizer] = steps.get(optimizer, 0) + 1
        if tracer.before_op is not None:
            tracer.before_op()
        for listener in tracer.after_step:
            listener(optimizer, steps[optimizer])
        then()

    patches.callback(register_optimizer_step_pre_hook(hidden(before)).remove)
    patches.callback(register_optimizer_step_post_hook(hidden(after)).remove)
