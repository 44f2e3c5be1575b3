"""Searches tile sizes for the tables in the `*tiles.py` files of `kernels/` on this GPU.

    python benchmarks/tune_tiles.py OUT.json KIND,MODEL,SHARDS,BATCH,CONTEXT[,CONTEXT ...] ...

KIND is products, head, early (what the products prefetch), lone, decode, prefill, latent, experts.
For prefill, and past 512, BATCH is the length of a chunk and CONTEXT its position. A MODEL may be
`8b+int4` or `8b+exact`. A candidate is judged by its mean loss against the best, over the contexts.
The prefill attention in `attention/hopper/` has fixed tiles, so no candidate changes its time.

Dependent launches overlap, so a kernel timed alone misleads. For a small batch each candidate is
timed inside a captured step of a few layers, one kernel at a time, starting from the current table.
The caches of so few layers can stay in L2, which flatters attention: confirm with `bench`.
"""

import functools
import gc
import itertools
import json
import math
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from steady import random_runner, seat, spread
from tile_candidates import EARLY, FEW_EARLY, candidates

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.experts import tiles as expert_tiles
from graphfence.inference.kernels.latent import tiles as latent_tiles
from graphfence.inference.kernels.linear import gemm_tiles
from graphfence.inference.kernels.linear.gemm_tiles import GemmTile
from graphfence.inference.runtime.modes import Eager
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.plan import SLOTS

LAYERS = 8
SETUPS = [
    (kind, f"random:{model}", *map(int, sizes))
    for kind, model, *sizes in (setup.split(",") for setup in sys.argv[2:])
]
CHOSEN = {}


def follow_chosen():
    product, decode, prefill = tiles.product, tiles.decode_attention, tiles.prefill_attention
    lone = tiles.batch_one_attention
    tiles.batch_one_attention = lambda *shape: CHOSEN.get("lone") or lone(*shape)
    tiles.product = lambda *shape: CHOSEN.get(shape[:2]) or product(*shape)
    tiles.decode_attention = lambda *shape: CHOSEN.get("decode") or decode(*shape)
    tiles.prefill_attention = lambda *shape: CHOSEN.get("prefill") or prefill(*shape)
    latent, by_head = latent_tiles.attention, latent_tiles.by_head
    latent_tiles.attention = lambda *shape: CHOSEN.get("latent") or latent(*shape)
    latent_tiles.by_head = lambda tokens, weights, exact: (
        by_head(tokens, weights, exact) | CHOSEN.get(("by head", weights.stride(2) == 1), {})
    )
    dense, grouped, one = gemm_tiles.dense_tile, gemm_tiles.grouped_tile, expert_tiles.batch_one

    def gemm_tile(key, otherwise):
        return GemmTile(**CHOSEN[key]) if key in CHOSEN else otherwise

    gemm_tiles.dense_tile = lambda kind, weight, tokens: gemm_tile(
        weight.shape, dense(kind, weight, tokens)
    )
    gemm_tiles.grouped_tile = lambda *shape, gated: gemm_tile(
        ("gated", gated), grouped(*shape, gated)
    )
    expert_tiles.batch_one = lambda gated, *rest: CHOSEN.get(("gated", gated)) or one(gated, *rest)


class Keeping(Eager):
    """Keeps a step's calls, to be made again and again. Nothing in them moves a sequence on."""

    def run(self, shape, call):
        if shape[0] != "choose":
            self.call = call
        return call()


def noted(calls, function, *arguments, **keywords):
    calls.append(functools.partial(function, *arguments, **keywords))
    return calls[-1]()


def build(layers, kind, model, shards, batch, *contexts):
    """A step for each context, and the candidates."""
    CHOSEN.clear()
    # The head would only add noise to the others' times.
    changes = {} if kind == "head" else {"vocabulary": 2064}
    decoder, steps = random_runner(model, shards, layers, **changes).decoder, []
    ops = decoder.ops
    for context in contexts:
        runner = Runner(decoder, mode := Keeping(decoder.device))
        prefills = kind == "prefill" or batch > SLOTS
        plan = seat(
            runner, [] if prefills else spread(batch, context), [(context, batch)] * prefills
        )
        attended = []
        decoder.ops = SimpleNamespace(
            **{name: getattr(ops, name) for name in dir(ops) if name[0] != "_"}
        )
        decoder.ops.advance = lambda *_: None
        decoder.ops.attend = functools.partial(noted, attended, ops.attend)
        runner.launch(plan)
        decoder.ops.attend = ops.attend
        # Equal tokens would take the same experts.
        runner.slots.last_tokens.copy_(torch.arange(len(runner.slots.last_tokens)))
        # The products of a large batch would drown attention in their noise.
        alone = [lambda seen=attended: [call() for call in seen]]
        steps += alone if batch > SMALL_BATCH and kind in ("decode", "prefill") else [mode.call]
    return steps, candidates(decoder, kind, batch)


def runs(step):
    try:
        step()
    except triton.OutOfResources:
        return False
    return True


def compile_share(worker, workers):
    """Fills Triton's cache, which is most of the work, on all cores."""
    follow_chosen()
    # Each starts elsewhere, so that they do not all compile a setup's other kernels.
    first = worker * len(SETUPS) // workers
    for index in (*range(first, len(SETUPS)), *range(first)):
        compile_setup(SETUPS[index], first=(worker + 4 * index) % workers, every=workers)
        gc.collect()
        torch.cuda.empty_cache()


def compile_setup(setup, first, every):
    [step], found = build(1, *setup[:5])
    pairs = [(kernel, tile) for kernel, choices in found.items() for tile in choices]
    for kernel, tile in pairs[first::every]:
        CHOSEN[kernel] = tile
        if not runs(step):
            del CHOSEN[kernel]


@functools.cache
def side_stream():
    return torch.cuda.Stream()


def microseconds(step, replays):
    if not runs(step):
        return math.inf
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` empties the allocator's cache, which takes longer than all the rest.
    with torch.cuda.stream(side_stream()):
        graph.capture_begin()
        step()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()
    for event in events:
        event.record()
        graph.replay()
    torch.cuda.synchronize()
    return sorted(a.elapsed_time(b) for a, b in itertools.pairwise(events))[replays // 2] * 1e3


def variants(choices, keep, early):
    """The first `keep` different tiles, each with every one of `early`."""
    name = next((name for name in ("early", "prefetch") if name in choices[0]), None)
    if not early or name is None:
        return choices[:keep]
    shapes = dict.fromkeys(tuple((tile | {name: None}).items()) for tile in choices)
    return [dict(shape) | {name: each} for shape in list(shapes)[:keep] for each in early]


def search(setup):
    gc.collect()
    torch.cuda.empty_cache()
    steps, found = build(LAYERS, *setup)

    def times(replays):
        return [round(microseconds(step, replays), 1) for step in steps]

    print(setup, "now", times(21))
    ranked = {}
    for keep, early, replays in ((None, FEW_EARLY, 5), (3, EARLY, 7), (5, (), 21)):
        for kernel, choices in found.items():
            timed = []
            for tile in variants(choices, keep, early if setup[3] <= SMALL_BATCH else ()):
                CHOSEN[kernel] = tile
                timed.append((times(replays), tile))
            best = [min(each) for each in zip(*(pair[0] for pair in timed), strict=True)]
            timed.sort(key=lambda pair: sum(a / b for a, b in zip(pair[0], best, strict=True)))
            found[kernel] = [tile for _, tile in timed]
            CHOSEN[kernel] = found[kernel][0]
            ranked.setdefault(str(kernel), []).append(timed)
    for kernel, rounds in ranked.items():
        found_times, tile = rounds[-1][0]
        print("  ", kernel, found_times, tuple(tile.values()), flush=True)
    return ranked


def main():
    workers = min(os.cpu_count(), torch.cuda.mem_get_info()[0] // (6 << 30))
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pool.starmap(compile_share, [(worker, workers) for worker in range(workers)], chunksize=1)
    follow_chosen()
    results = {}
    for setup in SETUPS:
        results[str(setup)] = search(setup)
        Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
