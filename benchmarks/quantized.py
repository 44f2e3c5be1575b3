"""Loading, start-up, decode and prefill with each `--weights`, beside 16 bits.

    python benchmarks/quantized.py random:8b
    python benchmarks/quantized.py random:70b int4

Each format has a fresh process and an empty Triton cache. Times are medians of 3 calls after one
more, from fresh prompts. A step is a call for 128 tokens less a call for one, over 127. The peak is
the allocator's on a GPU, and the growth of the resident memory on a CPU under Linux.
"""

import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.quantized.config import REPACKINGS
from graphfence.inference.checkpoints.weights import find_weights

PLAIN, CONTEXT, NEW_TOKENS = "bfloat16", 128, 128


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(model: str, name: str) -> dict[str, float]:
    weights, draw = None if name == PLAIN else name, random.Random(0)
    found = find_weights(open_checkpoint(model, weights=weights))
    spec, on_gpu = found.spec, torch.cuda.is_available()
    held = found.bytes_held(spec.shards(1)[0], torch.bfloat16)

    def seconds(batch: int, length: int, new_tokens: int) -> float:
        prompts = [draw.choices(range(spec.vocabulary), k=length) for _ in range(batch)]
        began = time.perf_counter()
        llm.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True, temperature=0)
        return time.perf_counter() - began

    def median(*call: int) -> float:
        return statistics.median([seconds(*call) for _ in range(4)][1:])

    def step(batch: int) -> float:
        return (median(batch, CONTEXT, NEW_TOKENS) - median(batch, CONTEXT, 1)) / (NEW_TOKENS - 1)

    before, began = resident("VmRSS"), time.perf_counter()
    with LLM(model, weights=weights, dtype=PLAIN) as llm:
        peak = torch.cuda.max_memory_reserved() if on_gpu else resident("VmHWM") - before
        if on_gpu:
            torch.cuda.synchronize()
        loaded = time.perf_counter() - began
        return {
            "weights, GB": held / 1e9,
            "peak over weights": peak / held,
            "load, s": loaded,
            "cold start with load, s": loaded + seconds(1, CONTEXT, 2),
            "batch 1, tokens/s": 1 / step(1),
            "batch 8, step ms": 1e3 * step(8),
            "prefill, ms": 1e3 * median(1, min(2048, spec.context - 1), 1),
        }


def main(model: str, *names: str) -> None:
    for name in names or (PLAIN, *REPACKINGS):
        with TemporaryDirectory() as cache:
            os.environ["TRITON_CACHE_DIR"] = cache
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures = pool.submit(measure, model, name).result()
        rounded = {label: round(value, 3) for label, value in figures.items()}
        print(json.dumps({"model": model, "weights": name, **rounded}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
