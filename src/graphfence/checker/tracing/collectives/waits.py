"""The tap on waits for a collective's handle, from Python and from C++."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from graphfence.checker.analysis import events as ev
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tensors import has_bytes
from graphfence.checker.tracing.threads.stalls import Stalls
from graphfence.checker.tracing.tracer import Token, Tracer
from graphfence.compat import groups

# C++ holds no reference to a stand-in's Python object, and would block forever if that had died.
# So stand-ins outlive the tracer, and are kept for a while after their last expected wait.
_lent: set["_StandIn"] = set()
_returned: deque["_StandIn"] = deque(maxlen=1024)


@dataclass(frozen=True, slots=True)
class Pending:
    """A launch that can be waited for. If `in_order`, a wait blocks a stream and not the thread."""

    token: Token
    device: int | None
    in_order: bool
    blocks_host: bool = False
    is_message: bool = False


class WaitTap:
    def __init__(self, tracer: Tracer, stalls: Stalls) -> None:
        self._tracer, self._stalls = tracer, stalls
        self._works: weakref.WeakKeyDictionary[Any, Sequence[Pending]] = weakref.WeakKeyDictionary()
        self._registered: weakref.WeakKeyDictionary[Any, list[Pending]] = (
            weakref.WeakKeyDictionary()
        )
        # The latest messages that have arrived, and so had a counterpart, seen or not.
        self.delivered: deque[int] = deque(maxlen=1024)
        # Set by the tap on futures: C++ has taken the future of these launches.
        self.on_native_future: Callable[[Sequence[Pending], Callable[[], None]], None]

    def install(self, patches: Patches) -> None:
        taps: dict[str, Callable[..., Any]] = {
            "wait": self._wait,
            "synchronize": self._hold_stream,
            "block_current_stream": self._hold_stream,
            "is_completed": self._is_completed,
        }
        for name, tap in taps.items():
            patches.around(dist.Work, name, tap)
            # A back end's own class of handle may bind the method again, as the fake one's does.
            for cls in dist.Work.__subclasses__():
                if name in vars(cls) and cls is not _StandIn:
                    patches.around(cls, name, tap)
        patches.around(*groups.REGISTER_WORK, self._register_work)

    def bind(self, work: dist.Work, pending: Sequence[Pending]) -> None:
        self._works[work] = pending

    def pending(self, work: dist.Work) -> Sequence[Pending]:
        return self._works.get(work, ())

    def lend(self, result: Any, pending: Pending, waits: int) -> Any:
        """Returns the op's result for a C++ caller, with a handle that reports its waits."""
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else groups.unbox_work(boxed)
        if work is None:
            return result
        self.bind(work, [pending])
        stand_in = _StandIn(self, work, waits).boxed()
        return (*result[:-1], stand_in) if isinstance(result, tuple) else stand_in

    def register(self, tensor: torch.Tensor, pending: Sequence[Pending]) -> None:
        if has_bytes(tensor):
            self._registered.setdefault(tensor.untyped_storage(), []).extend(pending)

    def wait_tensor(self, tensor: torch.Tensor) -> None:
        """Reports a wait for the handles that Python registered. Stand-ins report their own."""
        if self._registered and has_bytes(tensor):
            self.waited(self._registered.pop(tensor.untyped_storage(), ()))

    def waited(self, pending: Sequence[Pending], on_host: bool = False) -> None:
        tracer = self._tracer
        tracer.local.orderings += 1
        for each in pending:
            location, thread = tracer.locate(), tracer.thread()
            if each.in_order and each.device is not None and not on_host:
                stream = tracer.streams.current(each.device)
                tracer.emit(ev.Wait(thread, stream, each.token.id, location))
                if each.blocks_host:
                    tracer.emit(ev.Synchronize(thread, (stream,)))
            else:
                tracer.emit(ev.Wait(thread, None, each.token.id, location))
                if each.is_message and not each.in_order:
                    self.delivered.append(each.token.id)

    def _wait(
        self, original: Callable[..., bool], work: dist.Work, *args: Any, **kwargs: Any
    ) -> bool:
        pending = self.pending(work)
        if not pending:
            return original(work, *args, **kwargs)
        timed = any(timeout != timedelta(0) for timeout in (*args, *kwargs.values()))
        on_stream = pending[0].in_order
        if on_stream:
            # First, because CUDA raises if the wait crosses the edge of a capture.
            self.waited(pending)
        with self._stalls.blocked([] if timed else [each.token.id for each in pending]):
            # Muted, because Gloo copies a reduce-scatter's output in its wait.
            result = self._tracer.muted(original, work, *args, **kwargs)
        if timed or not on_stream:
            self.waited(pending, on_host=True)
        return result

    def _hold_stream(self, original: Callable[..., None], work: dist.Work) -> None:
        self.waited([each for each in self.pending(work) if each.device is not None])
        self._tracer.muted(original, work)

    def _is_completed(self, original: Callable[..., bool], work: dist.Work) -> bool:
        completed = original(work)
        if completed:
            self.waited(self.pending(work), on_host=True)
        return completed

    def _register_work(
        self, original: Callable[..., None], tensor: torch.Tensor, work: Any
    ) -> None:
        self.register(tensor, self.pending(work))
        original(tensor, work)


class _StandIn(dist.Work):
    """Wraps a handle for C++. It releases the real one when C++ would, to free its tensors."""

    def __init__(self, tap: WaitTap, work: dist.Work, waits: int) -> None:
        super().__init__()
        self._held: tuple[WaitTap, dist.Work] | None = tap, work
        self._waits = waits
        _lent.add(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._held is None:
            return True
        result = self._held[1].wait(timeout)
        self._waits -= 1
        if self._waits <= 0:
            self._give_back()
        return result

    def get_future(self) -> Any:
        assert self._held is not None
        tap, work = self._held
        tap.on_native_future(tap.pending(work), self._give_back)
        return work.get_future()

    def _give_back(self) -> None:
        self._held = None
        _lent.discard(self)
        _returned.append(self)
