"""Times loads through the public API. With no arguments, it measures the README's table.

    python benchmarks/loads.py
    python benchmarks/loads.py random:8b,weights=fp8,activations=fp8 step:64:512 mix:512

| Load | Figure |
|---|---|
| `step:BATCH:CONTEXT` | Milliseconds for one greedy decode step |
| `first:TOKENS` | Seconds to the first token of a new prompt |
| `turn:TOKENS` | The same for 200 new tokens, after an earlier turn of that length |
| `mix:REQUESTS` | Output tokens/s, with prompts and outputs each uniform from 100 to 1,024 tokens |
"""

import gc
import random
import sys
import time

from graphfence import LLM

ALL_FP8 = "weights=fp8,activations=fp8,kv_cache_dtype=fp8"
README_TABLE = [
    ["random:1b", "step:1:128"],
    ["random:8b", "step:1:128", "mix:512"],
    [f"random:8b,{ALL_FP8}", "step:1:128", "mix:512"],
    ["random:8b,weights=int4", "step:1:128"],
    ["random:30b-a3b", "step:1:128"],
    [f"random:30b-a3b,{ALL_FP8}", "mix:512"],
    ["random:gpt-oss-20b", "step:1:128", "mix:512"],
    ["random:qwen3.5-9b", "mix:512"],
    ["random:qwen3.5-27b,weights=fp8", "step:1:128"],
    ["random:qwen3.5-35b-a3b,weights=fp8", "step:1:128"],
    ["random:gemma4-26b-a4b", "step:1:128"],
    ["random:glm-4.7-flash", "step:1:128"],
]
DRAW = random.Random(5)


def new_prompt(tokens):
    return [DRAW.randrange(50_000) for _ in range(tokens)]


def seconds(llm, prompts, lengths):
    settings = [{"max_new_tokens": length} for length in lengths]
    began = time.perf_counter()
    llm.generate(prompts, settings=settings, temperature=0, ignore_eos=True)
    return time.perf_counter() - began


def step(llm, batch, context):
    """The difference between 72 and 8 new tokens. The first call puts the prompts in the cache."""
    prompts = [new_prompt(context) for _ in range(batch)]
    _, *times = (seconds(llm, prompts, [length] * batch) for length in (72, 72, 72, 8, 8))
    return f"{(min(times[:2]) - min(times[2:])) / 64 * 1e3:.3f} ms"


def first(llm, tokens):
    _, warm = (seconds(llm, [new_prompt(tokens)], [1]) for _ in range(2))
    return f"{warm:.3f} s"


def turn(llm, tokens):
    """The first turn warms up, and the second is timed."""
    conversation = new_prompt(tokens)
    for _ in range(2):
        answer = llm.generate(conversation, temperature=0, ignore_eos=True, max_new_tokens=37)
        conversation += [*answer.token_ids, *new_prompt(200)]
        waited = seconds(llm, [conversation], [1])
    return f"{waited:.3f} s"


def mix(llm, requests):
    # In this warm-up the requests end one after another, so it meets every batch size.
    warm_up = [2 + index % 48 for index in range(requests)]
    seconds(llm, [new_prompt(300) for _ in warm_up], warm_up)
    lengths = [DRAW.randint(100, 1024) for _ in range(requests)]
    prompts = [new_prompt(DRAW.randint(100, 1024)) for _ in lengths]
    return f"{sum(lengths) / seconds(llm, prompts, lengths):,.0f} tokens/s"


def measure(description, *loads):
    model, *pairs = description.split(",")
    options = dict(pair.split("=") for pair in pairs)
    with LLM(model, exact=options.pop("exact", None) == "True", **options) as llm:
        for load in loads:
            name, *sizes = load.split(":")
            timed = {"step": step, "first": first, "turn": turn, "mix": mix}[name]
            figure = timed(llm, *map(int, sizes))
            print(f"{description} {load}: {figure}", flush=True)


if __name__ == "__main__":
    for row in [sys.argv[1:]] if sys.argv[1:] else README_TABLE:
        measure(*row)
        gc.collect()
