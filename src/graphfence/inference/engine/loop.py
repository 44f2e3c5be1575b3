"""The decode loop. The host stays ahead of a GPU, so reading tokens and stopping never idle it."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.engine.request import Request
from graphfence.inference.engine.runner import Runner

log = logging.getLogger(__name__)
_STEPS_IN_FLIGHT = 3


@dataclass(frozen=True, slots=True)
class Step:
    """Each sequence's new token, or None if it has ended, and the request's times so far."""

    tokens: list[int | None]
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float


# As decorators these hold only while the generator runs, and leave its caller's modes alone.
@torch.inference_mode(False)
@torch.no_grad()
def generate(runner: Runner, request: Request) -> Generator[Step, None, None]:
    """All ranks see the same tokens, and so launch the same steps and stop together."""
    steps = max(request.limits)
    runner.begin(request.prompts, steps, request.sampling)
    began = settled = time.perf_counter()
    if runner.unsettled():
        log.info("compiling")
        runner.settle()
        runner.state.positions.tolist()
        settled = time.perf_counter()
    log.info("generating")
    runner.prefill(request.prompts)
    pending = deque([_read_later(runner.state.tokens)])
    in_flight = _STEPS_IN_FLIGHT if runner.decoder.device.type == "cuda" else 1
    live = [True] * len(request.prompts)
    for index in range(steps):
        while index and len(pending) < min(in_flight, steps - index):
            runner.decode()
            pending.append(_read_later(runner.state.tokens))
        chosen = pending.popleft()()
        now = time.perf_counter()
        if index == 0:
            prefilled = now
        tokens = [row[0] if going else None for row, going in zip(chosen, live, strict=False)]
        if -1 in tokens:
            raise InputError(
                f"the logits for new token {index} are not finite in {runner.decoder.dtype}: "
                "use a wider dtype, or check the weights"
            )
        yield Step(tokens, settled - began, prefilled - settled, now - prefilled)
        live = [
            token is not None and token not in request.stop and index + 1 < limit
            for token, limit in zip(tokens, request.limits, strict=True)
        ]
        if not any(live):
            return


@torch.inference_mode(False)
@torch.no_grad()
def logits(runner: Runner, request: Request) -> Generator[Tensor, None, None]:
    for prompt in request.prompts:
        runner.begin([prompt], 0)
        yield runner.all_logits(prompt)


def _read_later(tensor: Tensor) -> Callable[[], list[list[int]]]:
    if not tensor.is_cuda:
        return tensor.clone().tolist
    host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> list[list[int]]:
        copied.synchronize()
        return host.tolist()

    return read
