"""Collects the events of all taps in one rank, and feeds them to the detector in order."""

import _thread
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import FrameType
from typing import Any

import torch

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Call, Record
from graphfence.checker.analysis.detector import Detector
from graphfence.checker.analysis.findings import Finding, Location
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.tracing import places
from graphfence.checker.tracing.cuda.stream_names import StreamNames
from graphfence.checker.tracing.ops.copies import Copies
from graphfence.checker.tracing.ownership import held_by_program
from graphfence.checker.tracing.tensors import Storages, has_bytes, lies_in
from graphfence.compat import dispatch

_BACKLOG = 256
_NOTES = 50


class _UntappedLock(_thread.RLock):  # type: ignore[misc]
    __enter__, __exit__ = _thread.RLock.__enter__, _thread.RLock.__exit__


class Token:
    """Identifies a launch or an ordering edge for as long as its handle, lock or item lives."""

    __slots__ = ("_backlog", "_forget", "id")

    def __init__(self, number: int, backlog: deque[ev.Event]) -> None:
        # Made now: at interpreter shutdown, a finalizer finds no modules.
        self.id, self._backlog, self._forget = number, backlog, ev.Forget(number)

    def __del__(self) -> None:
        self._backlog.append(self._forget)


class Local(threading.local):
    """The state of one operating-system thread."""

    # Its lane, and the lane and thread whose backward pass it runs if it is one of autograd's.
    lane: str | None = None
    owner: tuple[str, int] | None = None
    # Inside PyTorch's own work, whose meaning a tap reports in its place.
    muted = False
    # Holds CUDA's ordering events back until the op that caused them has been reported.
    held: list[ev.Event] | None = None
    launching = False
    functional = False
    # For each custom op that it is inside: the name, the read-only arguments, the caller.
    read_only: tuple[tuple[str, Callable[[], list[tuple[str, torch.Tensor]]], FrameType], ...] = ()
    orderings = 0


def stranger(ident: int) -> str:
    """Returns the lane of a thread whose start was not seen."""
    return f"another thread#{ident}"


class Tracer:
    def __init__(
        self,
        rank: int,
        publish: Callable[[Record], None],
        on_finding: Callable[[Finding], None],
    ) -> None:
        self.detector = Detector(rank, on_finding, publish)
        self.publish = publish
        self.active = True
        # While idle, launches, waits and edges are followed, and accesses are not.
        self.idle = False
        # After an optimizer's step, listeners are told its number, from 1.
        self.before_step: list[Callable[[torch.optim.Optimizer], None]] = []
        self.after_step: list[Callable[[torch.optim.Optimizer, int], None]] = []
        self.local = Local()
        self.counts: Counter[str] = Counter()
        self.storages = Storages(self.freed)
        self.copies = Copies(self.storages)
        self.streams = StreamNames()
        # The lanes of running threads, pending callbacks and tasks, and the calls of open captures.
        self.lanes: set[str] = set()
        self.captured: dict[int, list[Call]] = {}
        # Runs before each op while C++ code owes waits that no tap can see.
        self.before_op: Callable[[], None] | None = None
        # Takes the arguments of each op for which autograd has made a node.
        self.on_forward_op: Callable[[Sequence[Any]], None] = lambda _: None
        # Set during a capture. It takes an op's name, inputs and outputs.
        self.on_captured_op: (
            Callable[[str, Sequence[torch.Tensor], Sequence[torch.Tensor]], None] | None
        ) = None
        self._notes: dict[str, dict[str, None]] = {"unseen": {}, "trusted": {}, "incomplete": {}}
        self._ran_on: set[str] = set()
        self._backlog: deque[ev.Event] = deque()
        self._lock = _UntappedLock()
        self._draining = False
        self._at_stake: Container[object] | None = None
        self._has_cuda = torch.backends.cuda.is_built()
        self._numbers = count(1)

    def post(self, event: ev.Event) -> None:
        """Queues an event without blocking, as is safe in a finalizer or under a C++ mutex."""
        if self.active:
            self._backlog.append(event)

    def emit(self, event: ev.Event) -> None:
        self.post(event)
        self.drain()

    def found(self, finding: Finding | None) -> None:
        """Reports a fault that shows in a single call, and so needs no events."""
        if finding is not None:
            with self.caught_up() as detector:
                detector.ledger.add(finding)

    def freed(self, space: ev.Space, base: int) -> None:
        if not self.active:
            return
        if self.detector.graphs.holds((space, base)):
            self.post(ev.Deallocate(space, base, self.thread(), places.locate(sys._getframe(1))))
        else:
            self.post(ev.Deallocate(space, base))

    def edge(self, kind: Callable[[str, None, int], ev.Event], token: Token) -> None:
        self.post(kind(self.thread(), None, token.id))
        if len(self._backlog) > _BACKLOG:
            self.drain()

    def drain(self) -> None:
        if not self.active:
            return
        with self._lock:
            # A finalizer or a signal handler may interrupt the loop below, on this same thread.
            if self._draining:
                return
            self._draining = True
            try:
                self._at_stake = None
                while self._backlog:
                    self.detector.feed(self._backlog.popleft())
                lanes = [*self.lanes]
                if len(lanes) == 1 and not torch.cuda.is_initialized():
                    self._at_stake = self.detector.at_stake(lanes[0])
            except Exception:
                self.incomplete(f"the checker itself failed\n{traceback.format_exc()}")
            finally:
                self._draining = False

    @contextmanager
    def caught_up(self) -> Iterator[Detector]:
        """Locks the detector, after feeding it every event that has been posted."""
        with self._lock:
            self.drain()
            yield self.detector

    def settle_results(self, also: Collection[ev.Allocation] = ()) -> set[ev.Allocation]:
        """Judges the unread results of collectives, because later reads will not be seen.

        Returns the results, and the allocations in `also`, that the program still holds.
        """
        # The stall sampler takes the lock too, so it has none of the program's frames in hand.
        with self.caught_up() as detector:
            held = self.muted(held_by_program, {*detector.unread(), *also})
            self.drain()
            detector.settle_unread(held)
        return held

    def gap(self) -> None:
        """Says that accesses go unseen from here on, or have until now."""
        self.settle_results()
        self.post(ev.Gap())

    def stop_in_fork(self) -> None:
        """Turns a forked child's copy off. Its lock may belong to a thread that was not copied."""
        self.active, self._lock = False, _UntappedLock()

    def token(self) -> Token:
        return Token(next(self._numbers), self._backlog)

    def new_lane(self, name: str) -> str:
        return f"{name}#{next(self._numbers)}"

    def thread(self) -> str:
        """The current lane. Autograd's threads act for the one that waits in backward()."""
        local = self.local
        if local.lane is not None:
            return local.lane
        if dispatch.in_backward():
            owners = (getattr(mode, "graphfence_owner", None) for mode in dispatch.modes())
            local.owner = next(filter(None, owners), local.owner)
        if local.owner is not None:
            return local.owner[0]
        # A thread of C++ gets new thread-local values each time that it enters Python.
        return stranger(threading.get_ident())

    def locate(self, kernel: str = "", frame: FrameType | None = None) -> Location:
        if self.local.lane is None and self.thread() == stranger(threading.get_ident()):
            self.unseen("the ops of a thread that was started before checking began")
        owner = self.local.owner if self.local.lane is None else None
        caller = places.frame_of(owner[1]) if owner else None
        return places.locate(frame or sys._getframe(1), kernel, None, caller)

    def alone(self) -> bool:
        """Whether there is only one thread. Any that starts later is ordered after its past."""
        return len(self.lanes) == 1

    def can_skip(self, values: Sequence[Any]) -> bool:
        """Whether an op on the tensors among these values cannot be part of any finding.

        With one thread and no GPU, only a few storages matter at any time.
        """
        if len(self.lanes) != 1 or (self._has_cuda and torch.cuda.is_initialized()):
            return self.idle
        if self._backlog or self._at_stake is None:
            self.drain()
        at_stake = self._at_stake
        return self.idle or (at_stake is not None and not (at_stake and lies_in(values, at_stake)))

    def touch(
        self,
        name: str,
        reads: Sequence[torch.Tensor],
        writes: Sequence[torch.Tensor],
        locate: Callable[[], Location] | None = None,
        host_stream: str | None = None,
    ) -> None:
        """Reports an op. `host_stream` is the stream that its host tensors are copied on."""
        if self.idle:
            return
        location = None
        lanes: dict[str | None, list[ev.Use]] = {}
        skip_new = self.alone() and host_stream is None
        for tensors, written in ((reads, False), (writes, True)):
            for tensor in tensors:
                if not has_bytes(tensor) or (skip_new and not self.storages.has_history(tensor)):
                    continue
                location = location or (locate or self.locate)()
                stream = (
                    self.streams.current(tensor.get_device()) if tensor.is_cuda else host_stream
                )
                lanes.setdefault(stream, []).append(self.storages.use(tensor, written, location))
        for stream, uses in lanes.items():
            self.run(stream, name, uses)

    def run(self, stream: str | None, name: str, uses: Sequence[ev.Use]) -> None:
        # Autograd calls record_stream, in C++, on the gradients that it passes between streams.
        guarded = stream is not None and dispatch.in_backward()
        if stream is not None:
            self._ran_on.add(stream)
        self.emit(ev.Op(self.thread(), stream, name, tuple(uses), guarded))

    def muted(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function without reporting the ops that it runs."""
        local = self.local
        before, local.muted = local.muted, True
        try:
            return call(*args, **kwargs)
        finally:
            local.muted = before

    def unseen(self, what: str) -> None:
        self._note("unseen", what)

    def trusted(self, what: str) -> None:
        self._note("trusted", what)

    def incomplete(self, reason: str) -> None:
        self._note("incomplete", reason)

    def blind(self, what: str, remedy: str) -> None:
        """Something ran that could hide any fault, so the run gets no verdict."""
        self.unseen(what)
        self.incomplete(f"the checker cannot see {what}: {remedy}")

    def _note(self, kind: str, text: str) -> None:
        if len(self._notes[kind]) < _NOTES:
            self._notes[kind][text] = None

    def report(self) -> Report:
        """Returns this rank's part of the report so far."""
        with self.caught_up() as detector:
            if detector.lost_history:
                self.blind(
                    "old accesses or launches that it had to forget, and that nothing had ordered",
                    "synchronize the threads or streams that share a buffer or a group more often",
                )
            unseen, trusted, incomplete = (tuple(notes) for notes in self._notes.values())
            counts: dict[str, Any] = {**self.counts, "streams": len(self._ran_on)}
            return Report(
                ranks=1,
                findings=tuple(detector.ledger.findings.values()),
                coverage=Coverage(**counts, unseen=unseen, trusted=trusted),
                timeline=detector.ledger.timeline(),
                incomplete=incomplete,
            )
