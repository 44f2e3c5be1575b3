"""The tap on futures and their callbacks, and on DDP, which waits for its futures in C++."""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from graphfence.checker.analysis import events as ev
from graphfence.checker.tracing.collectives.waits import Pending, WaitTap
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.threads.handoffs import ThreadTap
from graphfence.checker.tracing.threads.stalls import Stalls
from graphfence.checker.tracing.tracer import Token, Tracer
from graphfence.compat import dispatch, groups
from graphfence.compat.cpython import local_variables


@dataclass(slots=True, eq=False)
class _Promise:
    """What a wait for a future is ordered after: launches, and the ends of callbacks.

    `upstream` has the tokens of the launches that must finish before it can.
    """

    pending: Sequence[Pending] = ()
    tokens: Sequence[Token] = ()
    upstream: Sequence[int] = ()
    settled: bool = True


class FutureTap:
    def __init__(self, tracer: Tracer, waits: WaitTap, threads: ThreadTap, stalls: Stalls) -> None:
        self._tracer, self._waits, self._threads, self._stalls = tracer, waits, threads, stalls
        self._promises: weakref.WeakKeyDictionary[Any, _Promise] = weakref.WeakKeyDictionary()
        self._native: list[tuple[str, _Promise, Callable[[], None] | None]] = []
        self._post_backward: list[_Promise] = []
        waits.on_native_future = lambda pending, done: self._adopt(_of_launches(pending), done)

    def install(self, patches: Patches) -> None:
        patches.around(dist.Work, "get_future", self._get_future)
        patches.around(groups.Future, "wait", self._wait)
        patches.around(*groups.JIT_WAIT, self._wait)
        patches.around(*groups.POST_BACKWARD, self._install_post_backward)
        patches.around(groups.Future, "done", self._done)
        patches.around(groups.Future, "set_result", self._set_result)
        patches.around(groups.Future, "then", self._then)
        patches.around(groups.Future, "add_done_callback", self._then)
        patches.around(torch.futures.Future, "__init__", self._init)
        patches.around(*groups.COLLECT_ALL, self._collect_all)

    def settle(self) -> None:
        """DDP waits for its futures when the last autograd node has run, before any other op."""
        if dispatch.autograd_node() is not None:
            return
        thread = self._tracer.thread()
        for entry in [entry for entry in self._native if entry[0] == thread and entry[1].settled]:
            self._native.remove(entry)
            _, promise, done = entry
            self._acquire(promise)
            if done is not None:
                done()
        if not self._native:
            self._tracer.before_op = None

    def _adopt(self, promise: _Promise, done: Callable[[], None] | None = None) -> None:
        self._tracer.trusted("that DDP waits for its buckets at the end of the backward pass")
        self._stalls.awaited_by_backward(promise.upstream, anew=not self._native)
        self._native.append((self._tracer.thread(), promise, done))
        self._tracer.before_op = self.settle
        while self._post_backward and dispatch.in_backward():
            self._adopt(self._post_backward.pop())

    def _install_post_backward(
        self, original: Callable[..., None], reducer: Any, futures: Sequence[Any]
    ) -> None:
        """DDP waits for these when it next waits for buckets."""
        original(reducer, futures)
        self._post_backward += filter(None, map(self._promises.get, futures))

    def _bind(self, future: Any, promise: _Promise) -> None:
        self._promises[future] = promise
        if _in_comm_hook(sys._getframe(1)):
            self._adopt(promise)

    def _acquire(self, promise: _Promise) -> None:
        self._waits.waited(promise.pending)
        for token in promise.tokens:
            self._tracer.edge(ev.Acquire, token)

    def _init(self, original: Callable[..., None], future: Any, **kwargs: Any) -> None:
        original(future, **kwargs)
        self._bind(future, _Promise(tokens=[self._tracer.token()], settled=False))

    def _get_future(self, original: Callable[..., Any], work: dist.Work) -> Any:
        future = original(work)
        self._bind(future, _of_launches(self._waits.pending(work)))
        return future

    def _wait(self, original: Callable[..., Any], future: Any) -> Any:
        promise = self._promises.get(future, _Promise())
        with self._stalls.blocked(promise.upstream):
            result = original(future)
        self._acquire(promise)
        return result

    def _done(self, original: Callable[..., bool], future: Any) -> bool:
        done = original(future)
        promise = self._promises.get(future)
        # NCCL's futures are done as soon as the work is enqueued.
        if done and promise is not None and not any(each.in_order for each in promise.pending):
            self._acquire(promise)
        return done

    def _set_result(self, original: Callable[..., None], future: Any, result: Any) -> None:
        if promise := self._promises.get(future):
            for token in promise.tokens:
                self._tracer.edge(ev.Release, token)
            promise.settled = True
        original(future, result)

    def _then(self, original: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
        """The callback gets a lane of its own, also if it happens to run at once on this thread."""
        before = self._promises.get(future, _Promise())
        end = self._tracer.token()
        after = _Promise(tokens=[end], upstream=before.upstream, settled=False)
        lane = self._threads.branch("callback")

        def run(done: Any) -> Any:
            try:
                with self._threads.running(lane, end):
                    self._acquire(before)
                    return callback(done)
            finally:
                after.settled = True

        dispatch.hide_from_dynamo(run)
        chained = original(future, run)
        if chained is not None:
            self._bind(chained, after)
        return chained

    def _collect_all(self, original: Callable[..., Any], futures: Sequence[Any]) -> Any:
        parts = [self._promises.get(future, _Promise()) for future in futures]
        joined = original(futures)
        self._promises[joined] = _Promise(
            [each for part in parts for each in part.pending],
            [token for part in parts for token in part.tokens],
            [token for part in parts for token in part.upstream],
        )
        return joined


def _of_launches(pending: Sequence[Pending]) -> _Promise:
    return _Promise(pending, upstream=[each.token.id for each in pending])


def _in_comm_hook(frame: FrameType | None) -> bool:
    """DDP requires a communication hook to name its parameter `bucket`."""
    while frame is not None:
        code = frame.f_code
        named = "bucket" in code.co_varnames[: code.co_argcount]
        if named and isinstance(local_variables(frame).get("bucket"), dist.GradBucket):
            return True
        frame = frame.f_back
    return False
