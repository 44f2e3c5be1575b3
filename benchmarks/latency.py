"""Times to the first token: beside many short prompts, after a cached prefix, at new lengths.

python benchmarks/latency.py random:8b
"""

import random
import statistics
import sys
import time

from graphfence import LLM

draw = random.Random(0)


def fresh(length: int) -> list[int]:
    return draw.choices(range(1000), k=length)


def seconds(llm: LLM, prompts: list[list[int]]) -> float:
    began = time.perf_counter()
    llm.generate(prompts, max_new_tokens=1)
    return time.perf_counter() - began


def measure(llm: LLM) -> None:
    seconds(llm, [fresh(128)])
    new = [seconds(llm, [fresh(draw.randint(1, 4000))]) for _ in range(40)]
    print(f"40 new lengths: median {statistics.median(new):.3f} s, worst {max(new):.3f} s")
    prefix = fresh(4000)
    cases = {
        "4,000 tokens alone": lambda: [fresh(4000)],
        "4,000 cached tokens and 16 new": lambda: [prefix + fresh(16)],
        "4,000 tokens beside 63 prompts of 3": lambda: [fresh(4000), *map(fresh, [3] * 63)],
    }
    for name, prompts in cases.items():
        times = [seconds(llm, prompts())]
        times += [seconds(llm, prompts()) for _ in range(5 if times[0] < 5 else 1)]
        print(f"{name}: {statistics.median(times[1:]):.4f} s")


if __name__ == "__main__":
    with LLM(sys.argv[1]) as llm:
        measure(llm)
