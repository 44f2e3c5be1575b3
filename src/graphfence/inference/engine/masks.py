"""Computes the grammars' token masks, so that no request's grammar slows the others.

Usually all masks of a step are computed at once on llguidance's threads, while the device runs that
step's forward pass. A step would have to wait for a slow mask. So a sequence whose masks are slow
sits out of the steps until a background thread has computed its next one.
"""

import functools
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from graphfence.inference.engine.generation import Generation
from graphfence.inference.text.matcher import Matcher, compute_masks
from graphfence.inference.text.schemas import import_llguidance

# Fewer masks than this take less time than waking other threads does.
_PARALLEL_FROM = 4
# A usual mask takes some tens of microseconds.
_SLOW_MASK_SECONDS = 0.001
# A batch that takes longer than this, and a little more for each mask, has a slow mask in it.
_SLOW_BATCH_SECONDS, _BATCH_SECONDS_PER_MASK = 0.003, 0.00003
# After a slow mask, a sequence's masks stay in the background until so many in a row were fast.
_PROBATION_MASKS = 4
# How long an engine that has nothing else to do waits for a mask, before it looks for new requests.
_WAIT_SECONDS = 0.005


class Masks:
    """Only the engine's thread calls it.

    Without `may_pause` no sequence ever sits out. The engines of a job need that, because their
    schedules must not depend on timing.
    """

    def __init__(self, may_pause: bool) -> None:
        # The generations that the scheduler must not decode, because their next mask is not ready.
        self.paused: set[Generation] = set()
        self._may_pause = may_pause
        # How many more fast masks each slow generation must show.
        self._probation: dict[Generation, int] = {}
        self._background: dict[Generation, Future[float]] = {}

    def compute(self, generations: Sequence[Generation]) -> list[bytes]:
        """The next mask of each, for a step in which they all sample."""
        for generation in generations:
            # A preempted sequence samples at the end of its prefill, even if it is paused.
            if generation in self._background:
                self._finish_background(generation)
        pending = [
            (each, each.matcher)
            for each in generations
            if each.matcher is not None and not each.done and not each.matcher.has_mask
        ]
        if len(pending) < _PARALLEL_FROM:
            for generation, matcher in pending:
                self._note(generation, _timed_mask(matcher))
        else:
            executor, began = self._executor, time.perf_counter()
            compute_masks(executor, [matcher for _, matcher in pending])
            budget = _SLOW_BATCH_SECONDS + _BATCH_SECONDS_PER_MASK * len(pending)
            if time.perf_counter() - began > budget:
                # Each is timed alone next, which tells the slow ones from the others.
                self._probation |= {each: self._probation.get(each, 1) for each, _ in pending}
        if self._may_pause:
            self.paused.update(each for each in generations if each in self._probation)
        return [generation.allowed() for generation in generations]

    def start_slow_masks(self, advanced: Iterable[Generation]) -> None:
        """Starts the next mask of each paused generation that has just got a token."""
        for generation in self.paused.intersection(advanced) if self.paused else ():
            if generation.matcher and not (generation.done or generation in self._background):
                self._background[generation] = self._pool.submit(_timed_mask, generation.matcher)

    def resume_ready(self) -> None:
        for generation in [each for each, mask in self._background.items() if mask.done()]:
            self._finish_background(generation)

    def wait_a_moment(self) -> None:
        if self._background:
            wait(self._background.values(), _WAIT_SECONDS, FIRST_COMPLETED)

    def remove(self, generation: Generation) -> None:
        self.paused.discard(generation)
        self._probation.pop(generation, None)
        if (mask := self._background.pop(generation, None)) is not None:
            mask.cancel()

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _finish_background(self, generation: Generation) -> None:
        self._note(generation, self._background[generation].result())
        del self._background[generation]
        self.paused.discard(generation)

    def _note(self, generation: Generation, seconds: float) -> None:
        left = self._probation.pop(generation, 0) - 1
        if seconds > _SLOW_MASK_SECONDS:
            left = _PROBATION_MASKS
        if left > 0:
            self._probation[generation] = left

    @functools.cached_property
    def _executor(self) -> Any:
        return import_llguidance().LLExecutor(min(_cores(), 8))

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Slow masks get at most a quarter of the cores."""
        return ThreadPoolExecutor(min(max(_cores() // 4, 1), 4), "graphfence-masks")


def _timed_mask(matcher: Matcher) -> float:
    """Computes a matcher's next mask, and returns the processor time that it took."""
    began = time.thread_time()
    matcher.compute_mask()
    return time.thread_time() - began


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
