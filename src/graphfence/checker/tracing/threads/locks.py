"""The tap on locks, conditions, semaphores and barriers.

The locks inside logging, PyTorch and the like order threads by accident and would hide races, so
a lock is an edge only where it is taken on purpose.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

from graphfence.checker.analysis import events as ev
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.threads.handoffs import ThreadTap
from graphfence.checker.tracing.tracer import Tracer

Function = Callable[..., Any]

_FOR_THEIR_CALLER = {
    method.__code__ for method in (threading.Condition.__enter__, threading.Condition.__exit__)
}
_TAKE = partial(ev.Acquire, is_lock=True)
_HAND_OFFS = ("concurrent.futures._base", "multiprocessing.pool", "contextlib")
_BY_ACCIDENT = ("torch.", "tqdm.", "graphfence.checker.runs.", "graphfence.checker.tracing.")


def tap_locks(tracer: Tracer, threads: ThreadTap, patches: Patches) -> None:
    def acquire(original: Function, lock: Any, *args: Any, **kwargs: Any) -> Any:
        acquired = original(lock, *args, **kwargs)
        if acquired and _is_deliberate(caller := sys._getframe(1).f_back):
            # Under a condition a thread waits for its turn. A plain lock goes to the quickest.
            is_plain = caller is not None and caller.f_code not in _FOR_THEIR_CALLER
            tracer.edge(_TAKE if is_plain else ev.Acquire, threads.token(lock))
        return acquired

    def release(original: Function, lock: Any, *args: Any) -> Any:
        if _is_deliberate(sys._getframe(1).f_back):
            tracer.edge(ev.Release, threads.token(lock))
        return original(lock, *args)

    def meet(original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        is_condition = isinstance(owner, threading.Condition)
        if is_condition and not _is_deliberate(sys._getframe(1).f_back):
            return original(owner, *args, **kwargs)
        token = threads.token(owner._lock if is_condition else owner)
        tracer.edge(ev.Release, token)
        result = original(owner, *args, **kwargs)
        tracer.edge(ev.Acquire, token)
        return result

    for kind in (_thread.LockType, _thread.RLock):
        for name in ("acquire", "__enter__"):
            patches.around(kind, name, acquire)
        for name in ("release", "__exit__"):
            patches.around(kind, name, release)
    for name in ("wait", "wait_for"):
        patches.around(threading.Condition, name, meet)
    patches.around(threading.Barrier, "wait", meet)
    for name in ("acquire", "__enter__"):
        patches.around(threading.Semaphore, name, threads.acquiring)
    for semaphore in (threading.Semaphore, threading.BoundedSemaphore):
        patches.around(semaphore, "release", threads.releasing)


def _is_deliberate(frame: FrameType | None) -> bool:
    if frame is not None and frame.f_code in _FOR_THEIR_CALLER:
        frame = frame.f_back
    return frame is None or _locks_on_purpose(frame.f_globals.get("__name__") or "")


@cache
def _locks_on_purpose(module: str) -> bool:
    if module.partition(".")[0] in sys.stdlib_module_names:
        return module in _HAND_OFFS
    return not module.startswith(_BY_ACCIDENT)
