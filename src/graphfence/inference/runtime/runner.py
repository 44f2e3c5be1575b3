"""One rank's model, cache and mode. All ranks of a group make the same calls in the same order."""

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphfence.inference.kernels.ops import SMALL_BATCH
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime import slots, steps
from graphfence.inference.runtime.buffers import Buffers
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.runtime.modes import Call, Eager, Function
from graphfence.inference.runtime.scores import score
from graphfence.inference.runtime.steps import Needs
from graphfence.inference.runtime.transfers import read_later, upload
from graphfence.inference.scheduling.plan import SLOTS, Chunk, Plan

# How many of a prompt's tokens have their logits made at once.
_SCORED_AT_ONCE = 256
_ALL_NEEDS = [
    Needs(draws, cuts, adjusts, logprobs)
    for adjusts, logprobs, draws, cuts in itertools.product((False, True), repeat=4)
    if draws or not cuts
]


class Result(NamedTuple):
    """What a plan gave. Rows past its own are padding. See `scores.score` for a row of scores."""

    tokens: list[int]
    scores: list[list[float]]
    # By the place of the chunk in the plan.
    prompt_scores: dict[int, list[list[float]]]
    prompt_logits: dict[int, Tensor]
    # The host's time in calls that could compile or capture.
    compile_seconds: float


class Runner:
    """Runs plans, with no wait for the device. Call `grow` first.

    If it `keeps_logits`, `logits` has this rank's part for the last plan's rows, until the next.
    """

    def __init__(self, decoder: Decoder, mode: Eager, keeps_logits: bool = False) -> None:
        self.decoder, self.mode = decoder, mode
        self.logits: Tensor | None = None
        self._keeps_logits, self._threads = keeps_logits, threading.local()
        on_gpu = decoder.device.type == "cuda"
        self._stream = torch.cuda.current_stream(decoder.device) if on_gpu else None
        with self._working():
            self.cache, self.slots = PagedCache(decoder), slots.new_slots(decoder.device)
            self._buffers = Buffers(decoder, mode.adopt)
        self._adopt(self.slots)
        self._adjustments: slots.Adjustments | None = None
        self._forward = mode.compile(steps.forward)
        self._choosers: dict[Needs, Function] = {}
        self._needs_of = [Needs()] * (SLOTS + 1)
        # The decodes that the buffers hold, if they hold nothing else, and what they need.
        self._steady: tuple[int, ...] | None = None
        self._needs = Needs()
        self._compile_seconds = 0.0
        # Is called once, before the first call that may take long.
        self.on_compile: Callable[[], None] | None = None

    def grow(self, pages: int) -> None:
        self.synchronize()
        with self._working():
            self.mode.forget()
            self.cache.grow(pages)
        layers = self.cache.layers
        for tensor in (*layers.keys, *layers.values, *layers.rotations):
            self.mode.adopt(tensor, 0)
        self.mode.adopt(self.cache.table, 1)

    def launch(self, plan: Plan) -> Callable[[], Result]:
        """Returns a function that waits for the result."""
        buffers, chunked = self._buffers, bool(plan.chunks)
        tokens = len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
        choices = len(plan.decodes) + sum(chunk.chooses for chunk in plan.chunks)
        with self._working():
            self._upload(plan)
            size, rows = buffers.size(tokens, chunked), choices and buffers.size(choices)
            reach = buffers.reach(size, plan.longest)
            for shape, call in self._calls(size, reach, rows, self._needs, chunked).items():
                self.logits = self._run(shape, call)
            chosen = read_later(buffers.choosing(rows).chosen) if rows else list
            wants_scores = rows and self._needs.logprobs
            scores = read_later(buffers.choosing(rows).scores) if wants_scores else list
            prompt_scores, prompt_logits = self._prompts(plan)
        seconds, self._compile_seconds = self._compile_seconds, 0.0
        return lambda: Result(chosen(), scores(), prompt_scores, prompt_logits, seconds)

    def warm_up(self) -> None:
        """Compiles and captures every shape now, on padding."""
        with self._working():
            self._steady = None
            self._buffers.fill(Plan())
            shapes = self._buffers.shapes()
            # The largest first, so that the others fit into its memory.
            for (size, reach), needs, chunked in itertools.product(
                shapes, _ALL_NEEDS, (False, True)
            ):
                for shape, call in self._calls(
                    size, reach, min(size, SLOTS), needs, chunked
                ).items():
                    while not self.mode.is_warm(shape):
                        self._run(shape, call)
        self._compile_seconds = 0.0

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def close(self) -> None:
        self.logits = None
        self.mode.release()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """The current device and stream belong to a thread, and any thread may call."""
        with torch.inference_mode(False), torch.no_grad():
            if self._stream is None:
                yield
                return
            with torch.cuda.stream(self._stream):
                if not hasattr(self._threads, "blas"):
                    # A thread's first product makes its handle, which a capture would not allow.
                    self._threads.blas = torch.cuda.current_blas_handle()
                yield

    def _upload(self, plan: Plan) -> None:
        if plan.admissions:
            slots.admit(self.slots, plan.admissions, self.decoder.spec.vocabulary)
        for each in plan.admissions:
            needs = Needs(each.sampling.draws, each.sampling.cuts, each.adjusts, each.logprobs)
            self._needs_of[each.slot] = needs
            if each.adjusts:
                slots.start_adjusting(self._adjusting(), each, self.decoder.shard.vocabulary)
        if plan.pages:
            self.cache.assign(plan.pages)
        if plan.masks:
            slots.allow(self._adjusting(), plan.masks)
        if plan.chunks or plan.decodes != self._steady:
            self._steady = None
            self._buffers.fill(plan)
            choosing = (*plan.decodes, *(chunk.slot for chunk in plan.chunks if chunk.chooses))
            kinds = {self._needs_of[slot] for slot in choosing}
            self._needs = Needs(*map(any, zip(*kinds, strict=True)))
            self._steady = None if plan.chunks else plan.decodes

    def _calls(
        self, size: int, reach: int, rows: int, needs: Needs, chunked: bool
    ) -> dict[Hashable, Call]:
        """A common small step is one graph. Others are two, so that their shapes only add up."""
        hidden = partial(self._hidden, size, reach)
        if size <= SMALL_BATCH and not (chunked or needs.adjusts or needs.logprobs):
            return {("whole", size, reach, needs): lambda: self._choose(hidden(), needs)}

        def forward() -> None:
            self._buffers.hidden[:size].copy_(hidden())

        choice = [self._choice(rows, needs)] if rows else []
        return dict([(("forward", size, reach), forward), *choice])

    def _choice(self, rows: int, needs: Needs) -> tuple[Hashable, Call]:
        hidden, index = self._buffers.hidden, self._buffers.choosing(rows).index
        return ("choose", rows, needs), lambda: self._choose(hidden.index_select(0, index), needs)

    def _run(self, shape: Hashable, call: Call) -> Tensor | None:
        if self.mode.is_warm(shape):
            return self.mode.run(shape, call)
        announce, self.on_compile = self.on_compile, None
        if announce is not None:
            announce()
        began = time.perf_counter()
        result = self.mode.run(shape, call)
        self._compile_seconds += time.perf_counter() - began
        return result

    def _hidden(self, size: int, reach: int) -> Tensor:
        given, cache = self._buffers.given(size, reach), self.cache
        return self._forward(self.decoder, given, self.slots, cache.layers, cache.table)

    def _choose(self, hidden: Tensor, needs: Needs) -> Tensor | None:
        if needs not in self._choosers:
            self._choosers[needs] = self.mode.compile(steps.choose)
        self.mode.vary(hidden, 0)
        rows = self._buffers.choosing(len(hidden))
        adjustments = self._adjusting() if needs.adjusts else None
        logits = self._choosers[needs](self.decoder, hidden, rows, self.slots, adjustments, needs)
        # A graph would hold on to what it returns.
        return logits if self._keeps_logits else None

    def _adjusting(self) -> slots.Adjustments:
        if self._adjustments is None:
            self._adjustments = slots.new_adjustments(self.decoder)
            self._adopt(self._adjustments)
        return self._adjustments

    def _adopt(self, tensors: slots.Slots | slots.Adjustments) -> None:
        for each in fields(tensors):
            self.mode.adopt(getattr(tensors, each.name))

    def _prompts(self, plan: Plan) -> tuple[dict[int, list[list[float]]], dict[int, Tensor]]:
        """The scores and the logits that chunks have asked for. This does wait for the device."""
        scores, logits, first = {}, {}, len(plan.decodes)
        for place, chunk in enumerate(plan.chunks):
            if chunk.scored:
                parts = self._logits_of(first, len(chunk.scored), partial(self._score, chunk))
                scores[place] = parts.tolist()
            if chunk.keeps_logits:
                logits[place] = self._logits_of(
                    first, len(chunk.tokens), lambda part, _: self.decoder.gather(part)
                )
            first += len(chunk.tokens)
        return scores, logits

    def _logits_of(self, first: int, count: int, use: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        parts = []
        for start in range(0, count, _SCORED_AT_ONCE):
            real = min(_SCORED_AT_ONCE, count - start)
            index = torch.arange(self._buffers.size(real, True), device=self.decoder.device)
            index = (index + start).clamp(max=count - 1)
            logits = self.decoder.logits(self._buffers.hidden[first + index])
            parts.append(use(logits, index)[:real].cpu())
        return torch.cat(parts)

    def _score(self, chunk: Chunk, logits: Tensor, index: Tensor) -> Tensor:
        tokens = upload(chunk.scored, np.int32, logits.device)[index]
        return score(self.decoder, logits, tokens)
