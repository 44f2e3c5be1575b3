"""Times both sides of one case of `library_kernels.py`, and prints its row of the table."""

import functools
import statistics
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

DEVICE, DTYPE, EPS = "cuda", torch.bfloat16, 1e-6
# Four times an H100's L2 cache.
ROTATED_BYTES = 200_000_000
WARM_UPS, REPEATS = 4, 15
ROW = "{:<34}{:>10}  {:<38}{:>10}{:>9}"


@dataclass(frozen=True, slots=True)
class Side:
    """One implementation of a case. A pass makes each of its `calls` once."""

    # They do the same work, each on its own copy of the weights or the cache.
    calls: Sequence[Callable[[], Any]]
    # Turns what the first call returned into the tensor that is compared. It is not timed.
    result: Callable[[Any], Tensor] = lambda output: output
    # Runs before each pass. It is not timed.
    advance: Callable[[], object] = lambda: None


@dataclass(frozen=True, slots=True)
class WarmSide:
    """A side whose kernels are compiled. `run` makes one pass, as a CUDA graph if it can."""

    name: str
    side: Side
    run: Callable[[], object]
    result: Tensor


@functools.cache
def generator() -> torch.Generator:
    """A failed graph capture leaves the default generator unusable, so the data has its own."""
    return torch.Generator(device=DEVICE).manual_seed(0)


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, generator=generator(), device=DEVICE, dtype=DTYPE).mul_(scale)


def integers(values: Any) -> Tensor:
    return torch.as_tensor(values).to(device=DEVICE, dtype=torch.int32).contiguous()


def copies_for(nbytes: int) -> int:
    """How many copies of so many bytes it takes to evict each from L2 before its next use."""
    return max(4, -(-ROTATED_BYTES // nbytes))


def capture(run: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        run()
    finally:
        graph.capture_end()
    return graph.replay


def warm_up(name: str, side: Side) -> WarmSide:
    """Every side makes the same number of passes here, so recurrent states stay comparable."""

    def run() -> list[Any]:
        return [call() for call in side.calls]

    for _ in range(WARM_UPS):
        side.advance()
        first = run()[0]
    result = side.result(first).to(torch.float32, copy=True).flatten()
    try:
        return WarmSide(name=name, side=side, run=capture(run), result=result)
    except Exception:
        traceback.print_exc()
        return WarmSide(name=f"{name} (no graph)", side=side, run=run, result=result)


def microseconds(sides: Sequence[WarmSide]) -> list[float]:
    """The median time of one call. The sides take turns, so they run at the same clock speeds."""
    spans = [[] for _ in sides]
    for _ in range(REPEATS):
        for warm, own in zip(sides, spans, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            warm.side.advance()
            start.record()
            warm.run()
            end.record()
            own.append((start, end))
    torch.cuda.synchronize()
    return [
        1e3 * statistics.median(start.elapsed_time(end) for start, end in own) / len(w.side.calls)
        for w, own in zip(sides, spans, strict=True)
    ]


def describe(error: Exception) -> str:
    """One line for the table. Unless a library is merely missing, stderr gets the traceback."""
    if not isinstance(error, ModuleNotFoundError):
        traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]


def compare(case: str, *, ours: Side, libraries: Mapping[str, Callable[[], Side]]) -> None:
    """Prints our time beside that of the fastest of `libraries`, and a row for each that fails."""
    failures = {}
    try:
        sides = [warm_up(name="", side=ours)]
        for name, build in libraries.items():
            try:
                sides.append(warm_up(name=name, side=build()))
            except Exception as error:
                failures[name] = describe(error)
        times = microseconds(sides)
    except Exception as error:
        print(f"{case:<34}{describe(error)}", flush=True)
        return
    label, our_time = case + sides[0].name, f"{times[0]:.1f}"
    if len(sides) > 1:
        time, best = min(zip(times[1:], sides[1:], strict=True), key=lambda pair: pair[0])
        difference = ((sides[0].result - best.result).norm() / best.result.norm()).item()
        row = ROW.format(label, our_time, best.name, f"{time:.1f}", f"{difference:.1e}")
        print(row, flush=True)
    for name, reason in failures.items():
        print(ROW.format(label, our_time, name, f"  {reason}", ""), flush=True)
