"""Passes requests from the event loop to the engine's thread, and their progress back.

A generation holds its own tokens, so each step only reports which generations have changed.
Nothing queues up behind a slow reader: whenever it is ready, it gets all the tokens that are new.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.server.errors import ApiError
from graphfence.inference.server.metrics import Metrics

_IDLE_SECONDS = 0.25


class Ticket:
    """One HTTP request's places in the queue and its progress. Only the event loop uses it."""

    def __init__(self) -> None:
        self.arrived = time.perf_counter()
        self.places = 0
        self.generations: Sequence[Generation] = ()
        self.streams = False
        # The indices of the generations that have changed since the request last looked.
        self.changed: set[int] = set()
        self.woken = asyncio.Event()


@dataclass(slots=True)
class _Progress:
    """Which request a running generation belongs to, and how far the event loop has seen it."""

    ticket: Ticket
    index: int
    last_token_at: float
    tokens: int = 0


class Relay:
    """Admits requests to the queue, steps the engine, and wakes those that have new tokens."""

    def __init__(self, max_queue: int) -> None:
        self.max_queue = max_queue
        self.metrics = Metrics(lambda: self.engine and self.engine.statistics())
        # None until the engine has warmed up.
        self.engine: Engine | None = None
        self.draining = False
        # Once this is set, every request fails with it as the reason.
        self.failure: str | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._work = threading.Event()
        self._places = 0
        self._progress: dict[Generation, _Progress] = {}

    # On the engine's thread.

    def turn(self) -> bool:
        """Runs a step, or waits a moment for work. Returns whether it ran a step."""
        assert self.engine is not None
        self._work.clear()
        if not self.engine.busy:
            self.engine.check()
            self._work.wait(_IDLE_SECONDS)
            return False
        if changed := self.engine.step():
            self._on_loop(self._deliver, changed)
        return True

    def fail(self, reason: str) -> None:
        """Fails all requests, and /health. Any thread may call it, and the first reason stays."""
        self.failure = self.failure or reason
        self._on_loop(self._wake_all)

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._loop is not None:
            # The loop may have closed, with no request left to tell.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(function, *arguments)

    # On the event loop.

    def ready_engine(self) -> Engine:
        """The engine, or a 503 if it is still loading or has failed."""
        if self.failure is not None:
            raise ApiError(503, self.failure)
        if self.engine is None:
            raise ApiError(503, "the model is still loading: wait for /health")
        return self.engine

    def hold(self, ticket: Ticket, places: int) -> None:
        """Sets how many places in the queue the ticket holds: one for each of its sequences."""
        if places > self.max_queue:
            reason = f"n and the prompts make {places} choices, but the queue holds"
            raise ApiError(400, f"{reason} {self.max_queue}: split the request", "n")
        if self._places - ticket.places + places > self.max_queue:
            reason = f"the queue of {self.max_queue} sequences is full: try again later"
            raise ApiError(429, reason, code="rate_limit_exceeded")
        self._places += places - ticket.places
        ticket.places = places

    def submit(self, ticket: Ticket, generations: Sequence[Generation], streams: bool) -> None:
        self._loop = asyncio.get_running_loop()
        engine = self.ready_engine()
        ticket.generations, ticket.streams = generations, streams
        for index, generation in enumerate(generations):
            if generation.done:
                ticket.changed.add(index)
                ticket.woken.set()
            else:
                self._progress[generation] = _Progress(ticket, index, ticket.arrived)
                engine.submit(generation)
        self._work.set()

    def release(self, ticket: Ticket) -> None:
        """Frees the ticket's places in the queue, and cancels its unfinished generations."""
        self._places -= ticket.places
        for generation in ticket.generations:
            if self.engine is not None and not generation.done:
                self._progress.pop(generation, None)
                self.engine.cancel(generation)
                self._work.set()

    def _deliver(self, changed: Sequence[Generation]) -> None:
        now = time.perf_counter()
        for generation in changed:
            if (progress := self._progress.get(generation)) is None:
                continue
            done = generation.done
            if new := len(generation.token_ids) - progress.tokens:
                self._record_latency(progress, new, now)
            if done:
                del self._progress[generation]
            if done or progress.ticket.streams:
                progress.ticket.changed.add(progress.index)
                progress.ticket.woken.set()

    def _record_latency(self, progress: _Progress, new: int, now: float) -> None:
        seconds = now - progress.last_token_at
        if progress.tokens == 0:
            self.metrics.first_token.observe(seconds)
            new, progress.tokens = 0, new
        # A speculative step gives several tokens, which share the step's time equally.
        for _ in range(new):
            self.metrics.between_tokens.observe(seconds / new)
        progress.tokens += new
        progress.last_token_at = now

    def _wake_all(self) -> None:
        for progress in self._progress.values():
            progress.ticket.woken.set()
