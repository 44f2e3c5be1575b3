"""Where the time of a step goes, in `graph` mode.

Dependent launches overlap, so a kernel is charged the time from the last one's end to its own.
A case is BATCH,CONTEXT, and then the lengths of any prompts that the step also takes in.

    python benchmarks/step_profile.py random:8b 1,192 8,192 384,900 256,900,896,896
"""

import sys
from collections import Counter

import torch
from steady import random_runner, seat, spread
from torch.autograd import DeviceType

from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.plan import Plan

STEPS = 10
# These kernels serve several matrices. Each use is named by its place after a layer's mixer.
PRODUCTS = ("_project", "_gemm")
MIXERS = ("_attend", "_delta")


def profile(runner: Runner, plan: Plan) -> Counter[str]:
    """Microseconds a step, by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEPS):
            runner.launch(plan)
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.end)
    charged: Counter[str] = Counter()
    ended, place = kernels[0].time_range.start, 0
    for kernel in kernels:
        name = kernel.name
        place = 0 if name.startswith(MIXERS) else place + (name in PRODUCTS)
        if name in PRODUCTS:
            name = f"{name} {place}"
        charged[name] += (kernel.time_range.end - ended) / STEPS
        ended = kernel.time_range.end
    return charged


def main(model: str, cases: list[str]) -> None:
    runner = random_runner(model)
    for case in cases:
        batch, context, *prompts = map(int, case.split(","))
        plan = seat(runner, spread(batch, context), [(0, length) for length in prompts])
        for _ in range(3):
            runner.launch(plan)()
        charged = profile(runner, plan._replace(admissions=(), pages=(), states=()))
        print(f"{model}, {case}: {sum(charged.values()):.0f} µs a step")
        for name, microseconds in charged.most_common(12):
            print(f"{microseconds:9.1f}  {name.lstrip('_')[:60]}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
