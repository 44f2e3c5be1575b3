"""The tap on threads: their start and join, pools, events and queues."""

import functools
import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import thread as pools
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from graphfence.checker.analysis import events as ev
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.places import frame_of
from graphfence.checker.tracing.tracer import Token, Tracer, stranger

Function = Callable[..., Any]

# These start threads that only draw progress bars, talk to compile workers or write to pipes.
_BYSTANDERS = ("tqdm.", "torch._inductor.", "multiprocessing.queues", "tensorboard.")


class _Local(threading.local):
    # What keeps a pool's worker among the running lanes until it asks for its next task.
    task: str | None = None


def may_race(thread: threading.Thread) -> bool:
    """Whether the thread may touch tensors now. An idle pool worker follows its next submit."""
    target = vars(thread).get("_target") or type(thread)
    if str(getattr(target, "__module__", "")).startswith(_BYSTANDERS):
        return False
    return not _is_worker(frame_of(thread.ident or 0))


def _is_worker(frame: FrameType | None) -> bool:
    code = frame and frame.f_code
    return code is not None and (code.co_filename, code.co_name) == (pools.__file__, "_worker")


class ThreadTap:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._local = tracer, _Local()
        self._tokens: weakref.WeakKeyDictionary[Any, dict[str, Token]] = weakref.WeakKeyDictionary()
        self._items: weakref.WeakKeyDictionary[Any, dict[int, deque[Token]]]
        self._items = weakref.WeakKeyDictionary()
        # Set once the tap on ops exists: makes the current thread's ops visible.
        self.watch_ops: Callable[[], AbstractContextManager[None]]

    def install(self, patches: Patches) -> None:
        patches.around(threading.Thread, "start", self._start)
        patches.around(threading.Thread, "join", self._join)
        patches.around(threading.Thread, "is_alive", self._is_alive)
        patches.around(ThreadPoolExecutor, "submit", self._submit)
        patches.around_hook("asyncio.base_events:BaseEventLoop.call_soon_threadsafe", self._soon)
        patches.around(threading.Event, "set", self.releasing)
        for name in ("wait", "is_set"):
            patches.around(threading.Event, name, self.acquiring)
        for owner, suffixes in ((queue.Queue, [""]), (queue.SimpleQueue, ["", "_nowait"])):
            for suffix in suffixes:
                patches.around(owner, f"put{suffix}", self._put)
                patches.around(owner, f"get{suffix}", self._get)
        patches.around(queue.Queue, "task_done", self.releasing)
        patches.around(queue.Queue, "join", self.acquiring)

    def branch(self, name: str) -> str:
        """A new lane that starts after all that this thread has done."""
        tracer = self._tracer
        token, lane = tracer.token(), tracer.new_lane(name)
        tracer.lanes.add(lane)
        tracer.edge(ev.Release, token)
        tracer.post(ev.Start(lane, token.id))
        return lane

    @contextmanager
    def running(self, lane: str, end: Token) -> Iterator[None]:
        tracer, local = self._tracer, self._tracer.local
        outer = local.lane, local.muted, local.held, local.launching
        local.lane, local.muted, local.held, local.launching = lane, False, None, False
        try:
            with self.watch_ops():
                yield
        finally:
            tracer.edge(ev.Release, end)
            tracer.post(ev.Exit(lane))
            tracer.lanes.discard(lane)
            local.lane, local.muted, local.held, local.launching = outer

    def token(self, owner: Any, purpose: str = "") -> Token:
        tokens = self._tokens.setdefault(owner, {})
        return tokens.get(purpose) or tokens.setdefault(purpose, self._tracer.token())

    def releasing(self, original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        self._tracer.edge(ev.Release, self.token(owner))
        return original(owner, *args, **kwargs)

    def acquiring(self, original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(owner, *args, **kwargs)
        if result is not False:
            self._tracer.edge(ev.Acquire, self.token(owner))
        return result

    def _start(self, original: Function, thread: Any) -> None:
        lane, end, body = self.branch(thread.name), self.token(thread), thread.run
        if not may_race(thread):
            self._tracer.lanes.discard(lane)

        def run() -> None:
            del thread.run
            with self.running(lane, end):
                body()

        thread.run = run
        original(thread)

    def _join(
        self, original: Function, thread: threading.Thread, *args: Any, **kwargs: Any
    ) -> None:
        original(thread, *args, **kwargs)
        thread.is_alive()

    def _is_alive(self, original: Function, thread: threading.Thread) -> bool:
        alive = original(thread)
        if not alive:
            if thread.ident is not None and thread not in self._tokens:
                self._tracer.post(ev.Release(stranger(thread.ident), None, self.token(thread).id))
            self._tracer.edge(ev.Acquire, self.token(thread))
        return alive

    def _submit(
        self, original: Function, pool: Any, task: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The pool may be older than the tap, with workers and a queue that it has not seen."""
        token = self._tracer.token()
        lane = self._tracer.new_lane("task")
        self._tracer.lanes.add(lane)
        self._tracer.edge(ev.Release, token)

        def run() -> Any:
            self._local.task = lane
            self._tracer.edge(ev.Acquire, token)
            with self.watch_ops():
                return task(*args, **kwargs)

        return original(pool, run)

    def _soon(
        self, original: Function, loop: Any, callback: Function, *args: Any, **kwargs: Any
    ) -> Any:
        """Every way from another thread into an event loop ends here."""
        token = self._tracer.token()
        self._tracer.edge(ev.Release, token)

        @functools.wraps(callback)
        def run(*given: Any) -> Any:
            self._tracer.edge(ev.Acquire, token)
            return callback(*given)

        return original(loop, run, *args, **kwargs)

    def _put(self, original: Function, channel: Any, item: Any, *args: Any, **kwargs: Any) -> None:
        """Gives each item its own edge, so a producer that runs ahead hides no race."""
        token = self._tracer.token()
        self._tracer.edge(ev.Release, token)
        tokens = self._items.setdefault(channel, {}).setdefault(id(item), deque())
        tokens.append(token)
        try:
            original(channel, item, *args, **kwargs)
        except queue.Full:
            tokens.remove(token)
            raise
        if getattr(channel, "maxsize", 0) > 0:
            self._tracer.edge(ev.Acquire, self.token(channel, "room"))

    def _get(self, original: Function, channel: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_worker(sys._getframe(1).f_back):
            self._tracer.lanes.difference_update((self._tracer.local.lane, self._local.task))
        if getattr(channel, "maxsize", 0) > 0:
            self._tracer.edge(ev.Release, self.token(channel, "room"))
        item = original(channel, *args, **kwargs)
        items = self._items.get(channel, {})
        if tokens := items.get(id(item)):
            self._tracer.edge(ev.Acquire, tokens.popleft())
            if not tokens:
                items.pop(id(item), None)
        return item
