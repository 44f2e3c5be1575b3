"""The memory that loading a shard peaks at, and that requests leave behind, on a CPU under Linux.

    python benchmarks/host_memory.py load HuggingFaceTB/SmolLM2-135M-Instruct RANKS DTYPE [WEIGHTS]
    python benchmarks/host_memory.py requests RANKS
"""

import random
import re
import sys
from dataclasses import replace
from pathlib import Path

import psutil

from graphfence import LLM
from graphfence.distributed.group import Group
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.runtime.build import load_decoder
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.options import resolve_options


def status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def load(model: str, ranks: str, dtype: str, narrow: str | None = None) -> None:
    options = resolve_options("eager", "cpu", dtype)
    weights = find_weights(open_checkpoint(model, weights=narrow))
    # Resets the peak to what the interpreter holds now.
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    decoder = load_decoder(weights, options, replace(alone(options), group=Group(0, int(ranks))))
    peak, shard = status("VmHWM") - before, sum(p.nbytes for p in decoder.parameters())
    print(f"a shard of {shard / 1e6:.0f} MB peaks at {peak / 1e6:.0f} MB: {peak / shard:.2f} times")


def requests(ranks: str) -> None:
    draw = random.Random(0)
    with LLM("random:micro", int(ranks), device="cpu") as llm:
        processes = [psutil.Process(), *psutil.Process().children()]
        for count in range(1, 20_001):
            prompts = [draw.randbytes(draw.randint(1, 50)).hex() for _ in range(draw.randint(1, 4))]
            if count % 3:
                llm.generate(prompts, max_new_tokens=3, temperature=1)
            else:
                next(llm.stream(prompts[0]))
            if count % 2000 == 0:
                resident = sum(process.memory_info().rss for process in processes)
                print(f"{count:5} requests: {resident / 1e6:.1f} MB")


if __name__ == "__main__":
    {"load": load, "requests": requests}[sys.argv[1]](*sys.argv[2:])
