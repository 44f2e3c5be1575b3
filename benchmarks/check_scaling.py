"""Is the checker's cost linear in the number of unwaited collectives, and of findings?

    python benchmarks/check_scaling.py [--sizes 400,4000]

Each program runs under `graphfence check --ranks 1`. The time is the processor time of the command
and its rank, less that of a program with one collective.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

START = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
x, rows = torch.ones(4), torch.ones({size}, 4)
"""
RACE = "work = dist.all_reduce(x, async_op=True)\ny = x * 2\nwork.wait()\n"
PROGRAMS = {
    "unwaited on one tensor": lambda size: (
        f"for _ in range({size}):\n    dist.all_reduce(x, async_op=True)\n    y = x + 1\n"
    ),
    "in flight on rows of one tensor": lambda size: (
        "works = [dist.all_reduce(row, async_op=True) for row in rows]\n"
        "for work, row in zip(works, rows):\n    work.wait()\n    y = row + 1\n"
    ),
    "distinct findings": lambda size: RACE * size,
}


def processor_seconds(body, size):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        script.write_text(START.format(size=size) + body + "dist.barrier()\n")
        command = [sys.executable, "-m", "graphfence", "check", "--ranks", "1", script]
        before = os.times()
        done = subprocess.run(command, capture_output=True, text=True)
        after = os.times()
    if done.returncode not in (0, 1):
        sys.exit(done.stdout + done.stderr)
    return sum(after[2:4]) - sum(before[2:4])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", default="400,4000")
    sizes = [int(size) for size in parser.parse_args().sizes.split(",")]
    start_up = processor_seconds("", 1)
    for name, program in PROGRAMS.items():
        times = (f"{processor_seconds(program(n), n) - start_up:.1f} s for {n:,}" for n in sizes)
        print(f"{name}: {', '.join(times)}", flush=True)
