"""What does a step cost outside the window of `graphfence check --steps`?

    torchrun --nproc-per-node 2 benchmarks/check_steps.py [--width 256]

A 2-layer transformer trains under DDP on Gloo. The three ways take turns, and the time is the
processor time of rank 0's main thread, which other load on the host disturbs least.
"""

import argparse
import statistics
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist

from graphfence.checker.runs.checking import checked_block
from graphfence.checker.runs.settings import Settings

WAYS = {
    "unchecked": nullcontext,
    "outside the window": lambda: checked_block(id, settings=Settings(steps=(10**6, None))),
    "inside": lambda: checked_block(id, settings=Settings(steps=(0, 10**6))),
}


def timed_step(model, optimizer, batch):
    start = time.thread_time()
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.thread_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=256)
    width = parser.parse_args().width
    dist.init_process_group("gloo")
    layers = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0) for _ in range(2)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(32, 2, width)
    times = {name: [] for name in WAYS}
    for _ in range(5):
        for name, way in WAYS.items():
            with way():
                times[name] += [timed_step(model, optimizer, batch) for _ in range(12)][2:]
    if dist.get_rank() == 0:
        plain = statistics.median(times["unchecked"])
        for name, median in zip(times, map(statistics.median, times.values()), strict=True):
            print(f"{name}: {median * 1000:.1f} ms a step, {median / plain:.2f} times")
    dist.destroy_process_group()
