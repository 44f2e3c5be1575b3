"""What a step of reinforcement learning costs the engine: an update, a sleep, a wake and a score.

python benchmarks/training.py random:8b

The trainer's tensors are on the same device, so it needs room for the model twice. Each figure is
the median of some rounds after a first, in which kernels compile and host memory is pinned.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.updates.tensors import needed_shapes
from graphfence.inference.models.spec import Spec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(call: Callable[..., object], *arguments: object, **settings: object) -> float:
    """Each of these calls waits for the device before it returns."""
    began = time.perf_counter()
    call(*arguments, **settings)
    return time.perf_counter() - began


def show(what: str, values: list[float], unit: str, goal: float) -> None:
    first, median = values[0], statistics.median(values[1:])
    print(f"{what}: {median:.3f} {unit} (first {first:.3f}; the goal on an H100 is under {goal})")


def measure_score(llm: LLM, spec: Spec, rounds: int, sequences: int, length: int) -> None:
    """Three quarters of each sequence are scored. Every call has new tokens, so none is cached."""
    ratios, split = [], length // 4
    for _ in range(rounds):
        plain, scored = torch.randint(spec.vocabulary, (2, sequences, length))
        prefill = seconds(llm.generate, plain.tolist(), max_new_tokens=1, temperature=0)
        score = seconds(llm.score, scored[:, :split].tolist(), scored[:, split:].tolist(), 0.7)
        ratios.append(score / prefill)
    show("score", ratios, "times the prefill", 1.15)


def measure_update(llm: LLM, spec: Spec, rounds: int) -> None:
    tensors = {
        name: torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) * 0.02
        for name, shape in needed_shapes(spec).items()
    }
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    show("update_weights", [seconds(llm.update_weights, tensors) for _ in range(rounds)], "s", 0.5)


def measure_sleep(llm: LLM, rounds: int) -> None:
    sleeps, in_use, wakes = [], [], []
    for _ in range(rounds):
        sleeps.append(seconds(llm.sleep))
        if DEVICE == "cuda":
            free, total = torch.cuda.mem_get_info()
            in_use.append((total - free) / 1e9)
        wakes.append(seconds(llm.wake) + seconds(llm.generate, [1] * 128, max_new_tokens=1))
    print(f"sleep: {statistics.median(sleeps[1:]):.3f} s (first {sleeps[0]:.3f})")
    if in_use:
        show("in use on the whole card while asleep", in_use, "GB", 1.5)
    show("wake to the first token", wakes, "s", 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5, choices=range(2, 100), metavar="N")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()
    spec = open_checkpoint(options.model).spec
    with LLM(options.model, dtype="bfloat16") as llm:
        measure_score(llm, spec, options.rounds, options.sequences, options.length)
        measure_update(llm, spec, options.rounds)
        measure_sleep(llm, options.rounds)
