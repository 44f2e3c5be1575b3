"""Tells a rank that can never go on by itself from one that is merely slow."""

import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import thread as pool
from contextlib import contextmanager
from types import FrameType

from graphfence.checker.analysis import events as ev
from graphfence.checker.tracing.threads import handoffs, locks
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat.cpython import local_variables
from graphfence.compat.dispatch import RUN_BACKWARD

# Where a thread sits while only another thread can wake it, unless it gave a timeout.
_PARKED = {
    threading.__file__: ("wait", "join", "_wait_for_tstate_lock", "_shutdown"),
    locks.__file__: ("acquire",),
    handoffs.__file__: ("_get",),
    pool.__file__: ("_worker",),
}


class Stalls:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._blocked: dict[int, Sequence[int]] = {}
        self._syncing: dict[int, tuple[ev.Synchronize | ev.Acquire, tuple[int, int, int]]] = {}
        self._backward: dict[int, list[int]] = {}
        self._launchers: set[int] = set()

    @contextmanager
    def blocked(self, tokens: Sequence[int], launching: bool = False) -> Iterator[None]:
        """Marks the thread as in a call that cannot return until these launches are matched."""
        thread = threading.get_ident()
        if launching:
            self._launchers.add(thread)
        self._blocked[thread] = tokens
        try:
            yield
        finally:
            self._blocked.pop(thread, None)

    def syncing(self, event: ev.Synchronize | ev.Acquire, frame: FrameType | None) -> None:
        """Notes the start of a synchronization, which lasts as long as `frame` does not move."""
        if frame is not None:
            self._syncing[threading.get_ident()] = event, self._position(frame)

    def awaited_by_backward(self, tokens: Sequence[int], anew: bool) -> None:
        owner = self._tracer.local.owner
        thread = threading.get_ident() if owner is None else owner[1]
        self._backward[thread] = [*([] if anew else self._backward.get(thread, [])), *tokens]

    def sample(self) -> tuple[tuple[int, ...], ...]:
        """Returns the launches that each blocked thread waits for, or nothing if any can go on.

        Daemon threads that have never launched are assumed to be helpers of libraries.
        """
        # The frames keep the program's tensors alive, which no search of the heap may see.
        with self._tracer.caught_up():
            return self._sample()

    def _sample(self) -> tuple[tuple[int, ...], ...]:
        frames = sys._current_frames()
        # With our own they would form a cycle, and keep the program's tensors until it is
        # collected. Graph trees notice such a tensor, and then synchronize or fail.
        del frames[threading.get_ident()]
        awaited = {thread: self._awaited(thread, frame) for thread, frame in frames.items()}
        in_autograd = any(awaited[thread] for thread in frames.keys() - _python_threads().keys())
        for ident, thread in _python_threads().items():
            matters = not thread.daemon or ident in self._launchers
            if matters and ident in frames and not awaited[ident]:
                top = frames[ident]
                if not (_is_parked(top) or (in_autograd and top.f_code is RUN_BACKWARD)):
                    return ()
        return tuple(tuple(tokens) for tokens in awaited.values() if tokens)

    def _awaited(self, thread: int, top: FrameType) -> Sequence[int]:
        if tokens := self._blocked.get(thread):
            return tokens
        event, position = self._syncing.get(thread, (None, None))
        if event is not None and position == self._position(top):
            with self._tracer.caught_up() as detector:
                return detector.ahead_of(event)
        return self._backward.get(thread, ()) if top.f_code is RUN_BACKWARD else ()

    def _position(self, frame: FrameType) -> tuple[int, int, int]:
        return id(frame.f_code), frame.f_lasti, self._tracer.counts["ops"]


def _python_threads() -> dict[int, threading.Thread]:
    # Python makes up a thread object for a C++ thread that asks for its own.
    real = (t for t in threading.enumerate() if type(t).__name__ != "_DummyThread")
    return {thread.ident: thread for thread in real if thread.ident is not None}


def _is_parked(frame: FrameType) -> bool:
    if frame.f_code.co_name not in _PARKED.get(frame.f_code.co_filename, ()):
        return False
    given = local_variables(frame)
    timeouts = (given.get("kwargs", given).get("timeout"), *given.get("args", ())[1:])
    return all(timeout in (None, -1) for timeout in timeouts)
