"""How much slower is decoding on a GPU when it is checked?

    python benchmarks/check_decode.py [--model random:1b] [--modes reduce-overhead,graph,eager]

The checked and the unchecked model each have a process, so that each keeps its own compiled code
and CUDA graphs. They take turns, and the median of each one's time per token is reported.
"""

import argparse
import multiprocessing
import statistics
import time
from contextlib import nullcontext

TOKENS = 100
ROUNDS = 5


def timed(llm, tokens):
    began = time.perf_counter()
    output = llm.generate("The river", max_new_tokens=tokens, temperature=0, ignore_eos=True)
    return time.perf_counter() - began, output.token_ids


def serve(pipe, model, mode, checked):
    import graphfence

    with (
        graphfence.checking() if checked else nullcontext(),
        graphfence.LLM(model, mode=mode) as llm,
    ):
        while pipe.recv():
            # The difference between two lengths leaves out the prefill.
            short, _ = timed(llm, TOKENS)
            long, tokens = timed(llm, 2 * TOKENS)
            pipe.send(((long - short) / TOKENS, tokens))


def start(model, mode):
    """The unchecked and the checked process, compiled and warm."""
    context, sides = multiprocessing.get_context("spawn"), []
    for checked in (False, True):
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, model, mode, checked))
        process.start()
        theirs.close()
        ours.send(True)
        sides.append((ours, process))
    for pipe, _ in sides:
        pipe.recv()
    return sides


def measure(mode, sides):
    results = [[], []]
    for _ in range(ROUNDS):
        for (pipe, _), found in zip(sides, results, strict=True):
            pipe.send(True)
            found.append(pipe.recv())
    plain, checked = (statistics.median(seconds for seconds, _ in found) for found in results)
    same = len({tuple(tokens) for found in results for _, tokens in found}) == 1
    print(
        f"{mode}: {plain * 1e3:.3f} ms a token unchecked, {checked * 1e3:.3f} ms checked, "
        f"{checked / plain:.2f} times; {'the same' if same else 'DIFFERENT'} tokens"
    )
    for pipe, process in sides:
        pipe.send(False)
        process.join()
        if process.exitcode:
            raise SystemExit("the run failed, or was not clean")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="random:1b")
    parser.add_argument("--modes", default="reduce-overhead,graph,eager")
    options = parser.parse_args()
    for mode in options.modes.split(","):
        measure(mode, start(options.model, mode))
