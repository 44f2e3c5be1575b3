"""Keeps one rank's recording: which step it is in, what it has sampled, and when to stop."""

import itertools
import os
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.compat.compiling import skipped_captures
from graphfence.compat.dispatch import in_backward
from graphfence.compat.timing import compiled_graphs, is_placeholder, outside_dispatch_modes
from graphfence.parity.compare import coarsest_dtype
from graphfence.parity.scripts.names import Names, script_line
from graphfence.parity.scripts.ops import OutputTracker, Perturbation, drawn_numbers
from graphfence.parity.scripts.overrides import script_has_seeded
from graphfence.parity.scripts.plan import RunPlan
from graphfence.parity.scripts.records import Draw, Kind, Record, RecordWriter, Summary
from graphfence.parity.scripts.samples import Sample, can_sample, shard_set, take_sample

# A rank that has recorded enough waits here to be stopped, rather than be stopped in the middle of
# writing a checkpoint. It goes on after this long, in case a peer needs it to get as far.
_PAUSE_SECONDS = 10.0
_MAX_DRAWS = 10_000


class Recorder:
    """The taps on outputs and on training share this, and hand it the tensors that they see."""

    def __init__(self, plan: RunPlan, folder: Path, rank: int) -> None:
        self.plan, self.summary = plan, Summary()
        self.names, self.tracker = Names(), OutputTracker()
        # The outermost modules called so far, kept only until an optimizer steps.
        self.called_models: dict[int, nn.Module] = {}
        self.has_optimizer = self.inside_call = self.awaits_backward = self.finished = False
        self._rank, self._writer = rank, RecordWriter(folder, rank)
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._clock = itertools.count()
        self._calls: Counter[tuple[int, str, bool]] = Counter()
        self._dtypes: set[torch.dtype] = set()
        self._device = torch.device("cpu")
        self._draws: list[Draw] = []
        self._perturbation = Perturbation() if plan.perturbed else None
        self._turn = 0

    def is_recording(self) -> bool:
        """False in a data loader's worker, and where checkpointing calls a module again."""
        is_ours = threading.get_ident() == self._thread and os.getpid() == self._process
        return is_ours and not (self.finished or in_backward() or is_capturing())

    def is_late(self) -> bool:
        """Whether it is this rank's turn to be late for collectives."""
        turn = self._turn + self.plan.first_late_rank
        return not self.finished and turn % self.plan.ranks == self._rank

    def next_call(self, kind: Kind, owner: str) -> Record | None:
        """Counts a call, and describes it unless it is past the limit."""
        step, with_grad = self.summary.steps, torch.is_grad_enabled()
        call = self._calls[step, owner, with_grad]
        self._calls[step, owner, with_grad] += 1
        if kind == "output":
            self._turn = step + call
        if call == self.plan.call_limit:
            self.summary.truncated += ((step, owner),)
            if not self.has_optimizer:
                self._stop(f"after {call} calls of {owner}")
        if call >= self.plan.call_limit or self.finished:
            return None
        return Record(kind, step, owner, call=call, with_grad=with_grad, line=script_line())

    def stamped(self, record: Record) -> Record:
        return replace(record, time=next(self._clock))

    def sample(self, record: Record, tensor: Tensor) -> Sample | None:
        return self.write(self.stamped(record), tensor)

    def write(self, stamped: Record, tensor: Tensor) -> Sample | None:
        if self.finished or is_placeholder(tensor):
            return None
        if not can_sample(tensor):
            if stamped.kind != "input":
                self.skip(f"the {stamped.kind} of {stamped.owner}, whose layout is not supported")
            return None
        with outside_dispatch_modes(), torch.no_grad():
            sample = take_sample(tensor)
            record = replace(stamped, shape=sample.shape, shard_set=shard_set(tensor))
            self._writer.add(record, sample)
        return sample

    def skip(self, what: str) -> None:
        if what not in self.summary.skipped:
            self.summary.skipped += (what,)

    def on_dropout(self) -> None:
        self.summary.dropout_line = self.summary.dropout_line or script_line()

    def after_op(self, op: Any, args: Any, result: Any) -> None:
        if self.finished:
            return
        if self._perturbation:
            self._perturbation.apply(op, result)
        self.tracker.after(op, args, result)
        if isinstance(result, Tensor) and result.numel() > 1:
            self._dtypes.add(result.dtype)
            self._device = result.device if result.is_cuda else self._device
        if len(self._draws) < _MAX_DRAWS and (drawn := drawn_numbers(op, result)):
            self._record_draw(*drawn)

    def _record_draw(self, op: str, elements: int, digest: str) -> None:
        line, step = script_line(), self.summary.steps
        if not (self.summary.unseeded_line or script_has_seeded()):
            self.summary.unseeded_line = line
        in_forward = self.inside_call or self.awaits_backward
        # Other in-place draws initialize weights, which a sharded layer often overwrites.
        if in_forward or not op.endswith("_"):
            draw = Draw(op, line, step, next(self._clock), elements, digest, in_forward)
            self._draws.append(draw)

    def stop_if_enough(self) -> None:
        steps = self.summary.steps
        if steps >= self.plan.steps:
            self._stop(f"after {steps} optimizer step{'s' * (steps > 1)}")
        elif self._writer.is_full:
            self.summary.is_full = True
            self._stop(f"in step {steps}, when a rank's samples had reached 1 GiB")

    def _stop(self, reason: str) -> None:
        self.summary.stopped = reason
        self.finish()
        time.sleep(_PAUSE_SECONDS)

    def finish(self) -> None:
        """Writes what was recorded. The script's later calls pass through unrecorded."""
        if self.finished or os.getpid() != self._process:
            return
        self.tracker.read_pending()
        self.finished, summary = True, self.summary
        summary.dtype = str(coarsest_dtype(self._dtypes, self._device)).removeprefix("torch.")
        summary.draws, summary.communicated = tuple(self._draws), tuple(self.tracker.communicated)
        summary.compiled_graphs = compiled_graphs()
        summary.captured = summary.captured and not skipped_captures()
        sys.stdout.flush()
        with outside_dispatch_modes():
            self._writer.close(summary)


def is_capturing() -> bool:
    """A call inside the script's own CUDA graph capture computes nothing yet."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
