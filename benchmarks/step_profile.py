"""Where the time of a decode step goes, in `graph` mode at a context of about 200.

Dependent launches overlap, so a kernel is charged the time from the last one's end to its own.

    python benchmarks/step_profile.py random:1b 1 8
"""

import sys
from collections import Counter

import torch
from torch.autograd import DeviceType

from graphfence.inference.checkpoints.checkpoint import find_weights, open_checkpoint
from graphfence.inference.runtime.build import load_decoder, make_runner
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.runtime.runner import Runner

STEPS = 20
# One kernel does three jobs, and what ran before it tells them apart.
PROJECTIONS = {"_gate_up": "down", "_qkv": "output", "down": "head"}


def profile(runner: Runner) -> Counter[str]:
    """Microseconds a step, by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEPS):
            runner.decode()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.end)
    charged: Counter[str] = Counter()
    ended, last_product = kernels[0].time_range.start, ""
    for kernel in kernels:
        name = PROJECTIONS.get(last_product, "?") if kernel.name == "_project" else kernel.name
        if kernel.name in ("_project", "_qkv", "_gate_up"):
            last_product = name
        charged[name] += (kernel.time_range.end - ended) / STEPS
        ended = kernel.time_range.end
    return charged


def main(model: str, batches: list[int]) -> None:
    options = resolve_options("graph", "cuda", "bfloat16")
    decoder = load_decoder(find_weights(open_checkpoint(model)), options, alone(options))
    runner = make_runner(decoder, options.mode)
    for batch in batches:
        prompts = [[1] * 192] * batch
        runner.begin(prompts, 64)
        runner.settle()
        runner.prefill(prompts)
        torch.cuda.synchronize()
        charged = profile(runner)
        print(f"{model}, batch {batch}: {sum(charged.values()):.0f} µs a step")
        for name, microseconds in charged.most_common():
            print(f"{microseconds:9.1f}  {name.lstrip('_')}")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1], list(map(int, sys.argv[2:])))
