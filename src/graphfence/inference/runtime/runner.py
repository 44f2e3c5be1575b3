"""One rank's model, cache and mode. All ranks of a group make the same calls in the same order."""

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from graphfence.inference.kernels.ops import SMALL_BATCH
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime import slots
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.runtime.modes import BoundStep, Eager
from graphfence.inference.runtime.page_layout import PageLayout
from graphfence.inference.runtime.passes import Passes
from graphfence.inference.runtime.prompt_scores import of_prompts
from graphfence.inference.runtime.steps import ALL_NEEDS, SamplingFlags
from graphfence.inference.runtime.transfers import read_later
from graphfence.inference.scheduling.plan import SLOTS, Plan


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
    Plans are for the windows of its `layout`, and by default for one table that keeps all.
    """

    _spare_slots = 0

    def __init__(
        self,
        decoder: Decoder,
        mode: Eager,
        keeps_logits: bool = False,
        layout: PageLayout | None = None,
    ) -> None:
        self.decoder, self.mode = decoder, mode
        self.logits: Tensor | None = None
        self._keeps_logits, self._threads = keeps_logits, threading.local()
        on_gpu = decoder.device.type == "cuda"
        self._stream = torch.cuda.current_stream(decoder.device) if on_gpu else None
        with self._working():
            self.cache = PagedCache(decoder, layout)
            self.slots = slots.new_slots(decoder.device, self._spare_slots)
            self._model = Passes(decoder, mode, self.slots, self.cache)
        self._buffers = self._model.buffers
        self._adopt(self.slots)
        self._adjustments: slots.Adjustments | None = None
        self._needs_of = [SamplingFlags()] * (SLOTS + 1)
        # The decodes and drafts that the buffers hold, if they hold nothing else, and their needs.
        self._steady: tuple[tuple[int, ...], int] | None = None
        self._needs = SamplingFlags()
        self._compile_seconds = 0.0
        # Is called once, before the first call that may take long.
        self.on_compile: Callable[[], None] | None = None

    def grow(self, pages: int) -> None:
        self.synchronize()
        with self._working():
            self.mode.forget()
            self.cache.grow(pages)
        self.cache.register(self.mode.adopt)

    def launch(self, plan: Plan) -> Callable[[], Result]:
        """Returns a function that waits for the result."""
        buffers = self._buffers
        with self._working():
            self._upload(plan)
            rows = self._step(plan)
            chosen = read_later(buffers.choosing(rows).chosen) if rows else list
            wants_scores = rows and self._needs.logprobs
            scores = read_later(buffers.choosing(rows).scores) if wants_scores else list
            prompt_scores, prompt_logits = of_prompts(self._model, plan)
        seconds, self._compile_seconds = self._compile_seconds, 0.0
        return lambda: Result(chosen(), scores(), prompt_scores, prompt_logits, seconds)

    def warm_up(self) -> None:
        """Compiles and captures every shape now, on padding."""
        with self._working():
            self._steady = None
            self._warm_up()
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
        if plan.rewinds:
            slots.rewind(self.slots, plan.rewinds)
        for each in plan.admissions:
            needs = SamplingFlags(
                each.sampling.draws, each.sampling.cuts, each.adjusts, each.logprobs
            )
            self._needs_of[each.slot] = needs
            if each.adjusts:
                slots.start_adjusting(self._adjusting(), each, self.decoder.shard.vocabulary)
        if plan.pages:
            self.cache.assign(plan.pages)
        if plan.masks:
            slots.allow(self._adjusting(), plan.masks)

    def _prepare(self, plan: Plan) -> None:
        if plan.chunks or (plan.decodes, plan.drafts) != self._steady:
            self._steady = None
            self._fill(plan)
            choosing = (*plan.decodes, *(chunk.slot for chunk in plan.chunks if chunk.chooses))
            kinds = {self._needs_of[slot] for slot in choosing}
            self._needs = SamplingFlags(*map(any, zip(*kinds, strict=True)))
            self._steady = None if plan.chunks else (plan.decodes, plan.drafts)

    def _fill(self, plan: Plan) -> None:
        self._buffers.fill(plan)

    def _step(self, plan: Plan) -> int:
        """Returns the number of rows that choose, with their padding."""
        self._prepare(plan)
        buffers, chunked = self._buffers, bool(plan.chunks)
        tokens = len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
        choices = len(plan.decodes) + sum(chunk.chooses for chunk in plan.chunks)
        size, rows = buffers.size(tokens, chunked), choices and buffers.size(choices)
        reach = buffers.reach(size, plan.longest)
        for shape, call in self._calls(size, reach, rows, self._needs, chunked).items():
            self.logits = self._run(shape, call)
        return rows

    def _warm_up(self) -> None:
        self._buffers.fill(Plan())
        # The largest first, so that the others fit into its memory.
        for (size, reach), needs, chunked in itertools.product(
            self._buffers.shapes(), ALL_NEEDS, (False, True)
        ):
            for shape, call in self._calls(size, reach, min(size, SLOTS), needs, chunked).items():
                self._warm(shape, call)

    def _warm(self, shape: Hashable, call: BoundStep) -> None:
        while not self.mode.is_warm(shape):
            self._run(shape, call)

    def _calls(
        self, size: int, reach: int, rows: int, needs: SamplingFlags, chunked: bool
    ) -> dict[Hashable, BoundStep]:
        """A common small step is one graph. Others are two, so that their shapes only add up."""
        hidden = partial(self._model.forward, size, reach)
        if size <= SMALL_BATCH and not (chunked or needs.adjusts or needs.logprobs):
            return {("whole", size, reach, needs): lambda: self._choose(hidden(), needs)}

        def forward() -> None:
            self._buffers.hidden[:size].copy_(hidden())

        choice = [self._choice(rows, needs)] if rows else []
        return dict([(("forward", size, reach), forward), *choice])

    def _choice(self, rows: int, needs: SamplingFlags) -> tuple[Hashable, BoundStep]:
        hidden, index = self._buffers.hidden, self._buffers.choosing(rows).index
        return ("choose", rows, needs), lambda: self._choose(hidden.index_select(0, index), needs)

    def _run(self, shape: Hashable, call: BoundStep) -> Tensor | None:
        if self.mode.is_warm(shape):
            return self.mode.run(shape, call)
        announce, self.on_compile = self.on_compile, None
        if announce is not None:
            announce()
        began = time.perf_counter()
        result = self.mode.run(shape, call)
        self._compile_seconds += time.perf_counter() - began
        return result

    def _choose(self, hidden: Tensor, needs: SamplingFlags) -> Tensor | None:
        logits = self._model.choose(hidden, needs, self._adjusting() if needs.adjusts else None)
        # A graph would hold on to what it returns.
        return logits if self._keeps_logits else None

    def _adjusting(self) -> slots.Adjustments:
        if self._adjustments is None:
            self._adjustments = slots.new_adjustments(self.decoder, self._spare_slots)
            self._adopt(self._adjustments)
        return self._adjustments

    def _adopt(self, tensors: slots.Slots | slots.Adjustments) -> None:
        for each in fields(tensors):
            self.mode.adopt(getattr(tensors, each.name))
