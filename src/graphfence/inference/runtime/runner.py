"""Runs the scheduler's plans on one rank. All ranks make the same calls in the same order."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime import slots
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.runtime.logprobs import of_prompts
from graphfence.inference.runtime.modes import BoundStep, Calls, Eager
from graphfence.inference.runtime.page_layout import PageLayout, single_table
from graphfence.inference.runtime.passes import ALL_FLAGS, Passes, SamplingFlags
from graphfence.inference.runtime.proposers import Proposer
from graphfence.inference.runtime.speculator import Speculator
from graphfence.inference.runtime.transfers import read_later
from graphfence.inference.scheduling.drafting import VERIFIED_ROWS
from graphfence.inference.scheduling.plan import SLOTS, Plan


class Result(NamedTuple):
    """What a plan produced. Rows beyond the plan's own are padding."""

    tokens: list[int]
    # Each token's log-probabilities, as `logprobs.logprobs` lays them out.
    scores: list[list[float]]
    # Both are keyed by the chunk's index in the plan.
    prompt_scores: dict[int, list[list[float]]]
    prompt_logits: dict[int, Tensor]
    # The time that the host spent in calls that may have compiled or captured.
    compile_seconds: float


class Runner:
    """Launches steps without waiting for the device. Call `grow` before the first.

    With `keeps_logits`, `logits` holds this rank's logits of the latest step until the next one.
    Plans must be made for the windows of the `layout`, which by default is a single page table.
    With a function that makes a `proposer` for the model's passes, plans may have drafts.
    """

    def __init__(
        self,
        decoder: Decoder,
        mode: Eager,
        keeps_logits: bool = False,
        layout: PageLayout | None = None,
        proposer: Callable[[Passes], Proposer] | None = None,
    ) -> None:
        self.decoder, self.mode = decoder, mode
        self.logits: Tensor | None = None
        self._keeps_logits, self._threads = keeps_logits, threading.local()
        on_gpu = decoder.device.type == "cuda"
        self._stream = torch.cuda.current_stream(decoder.device) if on_gpu else None
        layout = layout or single_table(decoder.spec)
        count = layout.limits.first_spare + (VERIFIED_ROWS if proposer else 0)
        # These tables are large, so they are allocated when a request first needs them.
        adjustments = functools.cache(lambda: slots.new_adjustments(decoder, count, mode.adopt))
        with self._on_stream():
            self.cache = PagedCache(decoder, layout)
            self.slots = slots.new_slots(decoder.device, count, mode.adopt)
            self._model = Passes(decoder, mode, self.cache, self.slots, adjustments)
            self._speculator = Speculator(proposer(self._model)) if proposer else None
        self._buffers = self._model.buffers
        self._flags_of_slot = [SamplingFlags()] * (SLOTS + 1)
        # The decodes and the number of drafts for which the buffers are filled, or None if they
        # hold anything else. While these stay the same, a step uploads nothing.
        self._steady: tuple[tuple[int, ...], int] | None = None
        self._flags = SamplingFlags()
        self._compile_seconds = 0.0
        self._has_run_large_batch = False
        self._run_sampler: Callable[[], None] | None = None
        # This is called once, before the first call that may take long.
        self.on_compile: Callable[[], None] | None = None

    def grow(self, pages: int) -> None:
        self.synchronize()
        with self._on_stream():
            self.mode.forget()
            self.cache.grow(pages)
        self.cache.register(self.mode.adopt)

    def launch(self, plan: Plan) -> Callable[[], Result]:
        """Launches a step, and returns a function that waits for its result.

        If the plan `awaits_masks`, `sample` must come before that, and before the next launch.
        """
        buffers = self._buffers
        readers: list[Callable[[], Any]] = [list, list]

        def finish(calls: Calls) -> None:
            for shape, call in calls.items():
                self.logits = self._run(shape, call)
            if rows:
                readers[0] = read_later(buffers.sampled_rows(rows).tokens)
            if rows and self._flags.logprobs:
                readers[1] = read_later(buffers.sampled_rows(rows).logprobs)

        with self._on_stream():
            self._update_slots(plan)
            calls, rows = self._step(plan)
            if plan.awaits_masks:
                # A step with a mask is always two calls: the forward pass and the sampler.
                forward, sampler = calls.items()
                self._run(*forward)
                self._run_sampler = functools.partial(finish, dict([sampler]))
            else:
                finish(calls)
            prompt_scores, prompt_logits = of_prompts(self.decoder, buffers, plan)
        seconds, self._compile_seconds = self._compile_seconds, 0.0

        def wait() -> Result:
            of_chunks = {place: read() for place, read in prompt_scores.items()}
            return Result(readers[0](), readers[1](), of_chunks, prompt_logits, seconds)

        return wait

    def sample(self, masks: Sequence[tuple[int, bytes]]) -> None:
        """Launches the sampler of the step that awaits these masks."""
        run_sampler, self._run_sampler = self._run_sampler, None
        assert run_sampler is not None
        with self._on_stream():
            if masks:
                slots.allow(self._model.adjustments(), masks)
            run_sampler()

    def warm_up(self) -> None:
        """Compiles and captures every shape of a step now, by running it on padding."""
        with self._on_stream():
            self._steady = None
            for calls in self._warm_up_calls():
                for shape, call in calls.items():
                    while not self.mode.is_warm(shape):
                        self._run(shape, call)
        self._compile_seconds = 0.0

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def close(self) -> None:
        self.logits = self._run_sampler = None
        self.mode.release()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Any thread may call the runner, but PyTorch keeps its current stream for each thread."""
        with torch.inference_mode(False), torch.no_grad():
            if self._stream is None:
                yield
                return
            with torch.cuda.stream(self._stream):
                if not hasattr(self._threads, "blas"):
                    # A thread's first product creates a cuBLAS handle, which a capture forbids.
                    self._threads.blas = torch.cuda.current_blas_handle()
                yield

    def _update_slots(self, plan: Plan) -> None:
        if plan.admissions:
            slots.admit(self.slots, plan.admissions, self.decoder.spec.vocabulary)
        if plan.rewinds:
            slots.rewind(self.slots, plan.rewinds)
        for each in plan.admissions:
            self._flags_of_slot[each.slot] = SamplingFlags(
                each.sampling.draws, each.sampling.cuts, each.adjusts, each.logprobs
            )
            if each.adjusts:
                held = self.decoder.shard.vocabulary
                slots.start_adjusting(self._model.adjustments(), each, held)
        if plan.pages:
            self.cache.assign(plan.pages)
        if plan.states:
            self.cache.assign_states(plan.states)
        if plan.masks:
            slots.allow(self._model.adjustments(), plan.masks)

    def _step(self, plan: Plan) -> tuple[Calls, int]:
        """Prepares a step. Returns its calls, and the number of rows that sample, with padding."""
        buffers, speculator, prefills = self._buffers, self._speculator, bool(plan.chunks)
        if speculator and plan.catch_up:
            self._steady = None
            for shape, call in speculator.proposer.catch_up(plan.catch_up).items():
                self._run(shape, call)
        if prefills or (plan.decodes, plan.drafts) != self._steady:
            self._fill_buffers(plan)
        if speculator and plan.drafts:
            calls, rows = speculator.calls(plan, self._flags)
        else:
            tokens = len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
            sampled = len(plan.decodes) + sum(chunk.chooses for chunk in plan.chunks)
            size = buffers.padded_size(tokens, prefills)
            rows = buffers.padded_size(sampled) if sampled else 0
            bucket = buffers.context_bucket(size, plan.longest)
            calls = self._calls(size, bucket, rows, self._flags, prefills)
        return calls, rows

    def _fill_buffers(self, plan: Plan) -> None:
        self._steady = None
        if self._speculator and plan.drafts:
            self._speculator.fill(plan)
        else:
            self._buffers.fill(plan)
        sampling = (*plan.decodes, *(chunk.slot for chunk in plan.chunks if chunk.chooses))
        kinds = {self._flags_of_slot[slot] for slot in sampling}
        self._flags = SamplingFlags(*map(any, zip(*kinds, strict=True)))
        self._steady = None if plan.chunks else (plan.decodes, plan.drafts)

    def _warm_up_calls(self) -> Iterator[Calls]:
        self._buffers.fill(Plan())
        # The largest shape comes first, so that the others fit into its graph's memory.
        shapes = itertools.product(self._buffers.shapes(), ALL_FLAGS, (False, True))
        for (size, bucket), flags, prefills in shapes:
            rows = min(size, self.cache.layout.limits.slots)
            yield self._calls(size, bucket, rows, flags, prefills)
        if self._speculator:
            yield from self._speculator.warm_up_calls()

    def _calls(
        self, size: int, bucket: int, rows: int, flags: SamplingFlags, prefills: bool
    ) -> Calls:
        """The calls of a step without drafts, in which `rows` of the `size` tokens sample.

        The usual small decode step is one graph. Any other step is two, a forward pass and a
        sampler, so that the numbers of their shapes add up instead of multiplying.
        """
        model, hidden = self._model, self._buffers.hidden

        def sample(states: Tensor) -> Tensor | None:
            logits = model.sample(states, flags)
            # A graph keeps alive whatever it returns.
            return logits if self._keeps_logits else None

        if size <= SMALL_BATCH and not (prefills or flags.adjusts or flags.logprobs):
            return {("whole", size, bucket, flags): lambda: sample(model.forward(size, bucket))}

        def forward() -> None:
            hidden[:size].copy_(model.forward(size, bucket))
            self._has_run_large_batch |= size > SMALL_BATCH

        shape = "forward", size, bucket
        if size > SMALL_BATCH and self._has_run_large_batch:
            # Launching a step's kernels from Python takes longer than most steps do, so a new
            # length of prompt should delay only one request.
            self.mode.skip_warm_up(shape)
        calls: Calls = {shape: forward}
        if rows:
            index = self._buffers.sampled_rows(rows).index
            calls["choose", rows, flags] = lambda: sample(hidden.index_select(0, index))
        return calls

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
