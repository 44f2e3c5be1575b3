"""Does the checker's memory grow with the length of a run?

    torchrun --nproc-per-node 2 benchmarks/check_memory.py [--ops 200000,2000000]

Every op touches a buffer of a collective, and each hundred of them come with a new collective.
The growth is that of each rank's resident set since before the block. Rank 0 holds the watcher.
"""

import argparse

import psutil
import torch
import torch.distributed as dist

import graphfence

OPS_PER_STEP = 100


def step(x):
    work = dist.all_reduce(x, async_op=True)
    fresh = torch.ones(64)
    work.wait()
    for _ in range(OPS_PER_STEP - 2):
        fresh = fresh + x
    return fresh.zero_()


def resident():
    return psutil.Process().memory_info().rss / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", default="200000,2000000")
    marks = [int(ops) for ops in parser.parse_args().ops.split(",")]
    dist.init_process_group("gloo")
    x, done = step(torch.ones(64)), 0
    before = resident()
    with graphfence.checking():
        for mark in marks:
            while done < mark:
                x, done = step(x), done + OPS_PER_STEP
            print(
                f"rank {dist.get_rank()}: {resident() - before:.1f} MB after {done:,} ops\n", end=""
            )
    dist.destroy_process_group()
