"""Searches tile sizes for `kernels/tuned/tiles.py` on this GPU.

    python benchmarks/tune_tiles.py OUT.json KIND,MODEL,SHARDS,BATCH,CONTEXT[,CONTEXT ...] ...

KIND is products, lone, decode, prefill or experts. For prefill, BATCH is the length of a chunk and
CONTEXT its position. A candidate is judged by its mean loss against the best, over the contexts.
A MODEL such as `8b+int4` has narrow weights, whose table is `kernels/tuned/narrow_tiles.py`.
The table for experts is `expert_tiles.py`, and their BATCH past 512 is a chunk.

Dependent launches overlap, so a kernel timed alone misleads. For a small batch each candidate is
timed inside a captured step of a few layers, one kernel at a time, starting from the current table.
The caches of so few layers can stay in L2, which flatters attention: confirm with `bench`.
"""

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

from graphfence.inference.kernels import tuned
from graphfence.inference.kernels.ops import SMALL_BATCH
from graphfence.inference.kernels.tuned import expert_tiles, narrow_tiles, tiles
from graphfence.inference.runtime.modes import Eager
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.plan import SLOTS

LAYERS = 6
SETUPS = [
    (kind, f"random:{model}", *map(int, sizes))
    for kind, model, *sizes in (setup.split(",") for setup in sys.argv[2:])
]
# rows, columns, warps
VECTOR = [
    *[(4, 512, 1), (8, 512, 2), (16, 512, 4), (4, 1024, 2), (4, 1024, 4), (8, 1024, 4)],
    *[(2, 2048, 2), (2, 2048, 4), (4, 2048, 4), (4, 2048, 8), (8, 2048, 4), (8, 2048, 8)],
    *[(16, 2048, 8), (2, 4096, 4), (2, 4096, 8), (4, 4096, 4), (4, 4096, 8), (8, 4096, 8)],
    *[(8, 4096, 16), (2, 8192, 8), (4, 8192, 8), (4, 8192, 16)],
]
# rows, columns, slices, warps, stages
BATCH = [
    *[(16, 256, 4, 4, 4), (16, 256, 4, 4, 6), (16, 512, 4, 4, 3), (16, 512, 4, 4, 5)],
    *[(16, 512, 1, 4, 4), (32, 256, 4, 4, 4), (32, 256, 1, 4, 4), (32, 512, 1, 4, 4)],
    *[(64, 128, 1, 4, 4), (64, 128, 1, 4, 6), (64, 256, 1, 4, 4), (128, 128, 1, 8, 3)],
    *[(16, 512, 8, 8, 4), (16, 1024, 8, 8, 2), (16, 1024, 8, 8, 4), (16, 2048, 8, 8, 1)],
]
# rows, columns for each thread, warps
NARROW_VECTOR = [
    *[(4, 32, 1), (4, 32, 2), (4, 32, 4), (8, 16, 1), (8, 32, 1), (8, 32, 2), (8, 32, 4)],
    *[(8, 32, 8), (16, 16, 1), (16, 32, 1), (16, 32, 2), (16, 32, 4), (2, 32, 8), (4, 32, 8)],
]
NARROW_BATCH = [
    *[(16, 256, 4, 4, 4), (16, 512, 4, 4, 4), (16, 1024, 8, 8, 3), (32, 256, 4, 4, 4)],
    *[(32, 256, 1, 8, 3), (32, 512, 8, 8, 3), (64, 128, 1, 4, 4), (64, 256, 1, 4, 3)],
]
# members, tokens, warps
LONE = [
    *[(1, 256, 8), (1, 256, 16), (1, 128, 4), (1, 128, 8), (1, 128, 16), (1, 64, 4), (1, 64, 8)],
    *[(2, 256, 16), (2, 128, 8), (2, 128, 16), (2, 64, 4), (2, 64, 8), (4, 128, 8), (4, 128, 16)],
    *[(4, 64, 4), (4, 64, 8)],
]
# tokens, warps, stages, holds
FEW_DECODES = [
    *[(256, 8, 1, 1), (256, 4, 1, 1), (128, 4, 1, 1), (128, 4, 3, 1), (64, 4, 3, 1)],
    *[(64, 4, 3, 0), (64, 4, 5, 0), (128, 4, 3, 0), (64, 2, 3, 0), (32, 2, 3, 0)],
]
MANY_DECODES = [(64, 2, 3, 0), (64, 4, 3, 0), (32, 2, 3, 0), (32, 1, 3, 0)]
# queries, tokens, warps, stages
PREFILLS = [
    *[(128, 64, 8, 3), (128, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 5), (128, 32, 4, 3)],
    *[(64, 64, 4, 2), (64, 64, 4, 3), (64, 64, 4, 5), (64, 32, 4, 3), (64, 128, 4, 3)],
]
# rows, columns, warps
LONE_EXPERTS = [
    *[(1, 256, 1), (2, 256, 1), (4, 256, 1), (1, 1024, 1), (2, 1024, 1), (4, 1024, 1)],
    *[(8, 1024, 1), (2, 1024, 4), (4, 1024, 4), (2, 2048, 4), (4, 2048, 2), (4, 2048, 4)],
    *[(8, 2048, 2), (8, 2048, 4), (8, 2048, 8), (8, 4096, 4), (16, 4096, 4)],
]
# pairs, rows, columns, warps, stages
GROUPED = [
    *[(16, 32, 256, 4, 3), (16, 64, 64, 4, 5), (16, 64, 128, 4, 3), (16, 64, 128, 4, 5)],
    *[(16, 64, 256, 4, 3), (32, 64, 128, 4, 3), (32, 128, 64, 4, 4), (64, 64, 64, 4, 4)],
    *[(64, 128, 64, 4, 4), (64, 128, 64, 8, 4), (128, 64, 64, 4, 4), (128, 128, 64, 8, 3)],
]
CHOSEN = {}


def follow_chosen():
    product, decode, prefill = tiles.product, tiles.decode_attention, tiles.prefill_attention
    lone = tiles.lone_attention
    tiles.lone_attention = lambda *shape: CHOSEN.get("lone") or lone(*shape)
    tiles.product = lambda *shape: CHOSEN.get(shape[:2]) or product(*shape)
    tiles.decode_attention = lambda *shape: CHOSEN.get("decode") or decode(*shape)
    tiles.prefill_attention = lambda *shape: CHOSEN.get("prefill") or prefill(*shape)
    one, many = expert_tiles.lone, expert_tiles.grouped
    expert_tiles.lone = lambda gated, *rest: CHOSEN.get(("gated", gated)) or one(gated, *rest)
    expert_tiles.grouped = lambda gated, *rest: CHOSEN.get(("gated", gated)) or many(gated, *rest)


def product_candidates(columns, batch):
    if batch > 1:
        names = ("ROWS", "COLUMNS", "SLICES", "num_warps", "num_stages")
        found = [dict(zip(names, tile, strict=True)) for tile in BATCH]
        early = [(0, 0), (0, 2048), (1, 0), (1, 2048)]
        return [{**tile, "HOLDS": h, "AHEAD": ahead} for tile in found for h, ahead in early]
    return [
        {"ROWS": rows, "COLUMNS": width, "SLICES": 1, "HOLDS": 1, "AHEAD": ahead, "num_warps": w}
        for rows, width, w in VECTOR
        if columns / 8 <= width < 2 * columns
        for ahead in ((0, 4096) if width < columns else (0,))
    ]


def narrow_candidates(format, batch):
    if batch > 1:
        names = ("ROWS", "COLUMNS", "SLICES", "num_warps", "num_stages")
        found = [dict(zip(names, tile, strict=True)) for tile in NARROW_BATCH]
        return [{**tile, "HOLDS": 0, "AHEAD": ahead} for tile in found for ahead in (0, 4096)]
    piece = narrow_tiles.piece(format)
    shapes = sorted({(rows, 32 * min(each, piece) * w, w) for rows, each, w in NARROW_VECTOR})
    return [
        narrow_tiles.fitted({"ROWS": rows, "COLUMNS": width, "num_warps": w}, 1, format)
        | {"SLICES": 1, "HOLDS": 1, "AHEAD": ahead}
        for rows, width, w in shapes
        if width < 2 * format.columns
        for ahead in ((0, 8192) if width < format.columns else (0,))
    ]


def expert_candidates(matrix, gated, batch):
    if batch > 1:
        return [dict(zip(expert_tiles.GROUPED_NAMES, tile, strict=True)) for tile in GROUPED]
    found = [dict(zip(expert_tiles.LONE_NAMES, tile, strict=True)) for tile in LONE_EXPERTS]
    return [
        tile
        for tile in found
        if tile["ROWS"] > gated and matrix.shape[1] / 8 <= tile["COLUMNS"] < 2 * matrix.shape[1]
        if not matrix.format or tile == narrow_tiles.fitted(tile, 1, matrix.format)
    ]


def candidates(decoder, kind, batch):
    layer = decoder.layers[0]
    if kind == "experts":
        matrices = {True: layer.experts_gate_up, False: layer.experts_down}
        return {("gated", key): expert_candidates(m, key, batch) for key, m in matrices.items()}
    if kind == "prefill":
        names = ("QUERIES", "TOKENS", "num_warps", "num_stages")
        return {kind: [dict(zip(names, tile, strict=True)) for tile in PREFILLS]}
    if kind == "lone":
        names = ("MEMBERS", "TOKENS", "num_warps", "maxnreg")
        found = [
            (*tile, most) for tile in LONE for most in (128, 168, 255) if most * tile[2] <= 2048
        ]
        return {kind: [dict(zip(names, tile, strict=True)) for tile in found]}
    if kind == "decode":
        names = ("TOKENS", "num_warps", "num_stages", "HOLDS", "SPLITS")
        shapes = MANY_DECODES if batch > SMALL_BATCH else FEW_DECODES
        counts = (64,) if batch > SMALL_BATCH else (16, 32) if batch == 1 else (32,)
        found = [(*tile, splits) for tile in shapes for splits in counts]
        return {kind: [dict(zip(names, tile, strict=True)) for tile in found]}
    mlp = (layer.gate_up, layer.down) if layer.dense else (layer.router,)
    matrices = (layer.qkv, layer.out, *mlp, decoder.embedding)
    return {
        matrix.shape: narrow_candidates(matrix.format, batch)
        if matrix.format
        else product_candidates(matrix.shape[1], batch)
        for matrix in matrices
    }


class Keeping(Eager):
    """Keeps a step's calls, to be made again and again. Nothing in them moves a sequence on."""

    def run(self, shape, call):
        if shape[0] != "choose":
            self.call = call
        return call()


def build(layers, kind, model, shards, batch, *contexts):
    """A step for each context, and the candidates."""
    # The head would only add noise to attention's times.
    changes = {} if kind == "products" else {"vocabulary": 2048 if kind == "experts" else 1024}
    decoder, steps = random_runner(model, shards, layers, **changes).decoder, []
    CHOSEN.clear()
    for context in contexts:
        runner = Runner(decoder, mode := Keeping(decoder.device))
        prefills = kind == "prefill" or batch > SLOTS
        plan = seat(
            runner, [] if prefills else spread(batch, context), [(context, batch)] * prefills
        )
        attended = []
        decoder.ops = SimpleNamespace(**vars(tuned))
        decoder.ops.advance = lambda *_: None
        decoder.ops.attend = lambda *a, seen=attended: seen.append(a) or tuned.attend(*a)
        runner.launch(plan)
        decoder.ops.attend = tuned.attend
        # Equal tokens would take the same experts.
        runner.slots.last_tokens.copy_(torch.arange(len(runner.slots.last_tokens)))
        # The products of a large batch would drown attention in their noise.
        alone = [lambda seen=attended: [tuned.attend(*arguments) for arguments in seen]]
        steps += alone if batch > SMALL_BATCH and kind != "experts" else [mode.call]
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
    counter = itertools.count()
    for setup in SETUPS:
        gc.collect()
        torch.cuda.empty_cache()
        [step], found = build(1, *setup[:5])
        for kernel, choices in found.items():
            for tile in choices:
                if next(counter) % workers == worker:
                    CHOSEN[kernel] = tile
                    if not runs(step):
                        del CHOSEN[kernel]


def microseconds(step, replays):
    if not runs(step):
        return math.inf
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()
    for event in events:
        event.record()
        graph.replay()
    torch.cuda.synchronize()
    return sorted(a.elapsed_time(b) for a, b in itertools.pairwise(events))[replays // 2] * 1e3


def search(setup):
    steps, found = build(LAYERS, *setup)

    def times(replays):
        return [round(microseconds(step, replays), 1) for step in steps]

    print(setup, "now", times(21))
    ranked = {}
    for keep, replays in ((None, 7), (6, 21)):
        for kernel, choices in found.items():
            timed = []
            for tile in choices[:keep]:
                CHOSEN[kernel] = tile
                timed.append((times(replays), tile))
            best = [min(each) for each in zip(*(pair[0] for pair in timed), strict=True)]
            timed.sort(key=lambda pair: sum(a / b for a, b in zip(pair[0], best, strict=True)))
            found[kernel] = [tile for _, tile in timed]
            CHOSEN[kernel] = found[kernel][0]
            ranked.setdefault(str(kernel), []).append(timed)
    for kernel, rounds in ranked.items():
        for found_times, tile in rounds[-1][:3]:
            print("  ", kernel, found_times, tuple(tile.values()))
    return ranked


def main():
    workers = min(os.cpu_count(), torch.cuda.mem_get_info()[0] // (5 << 30))
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pool.starmap(compile_share, [(worker, workers) for worker in range(workers)], chunksize=1)
    follow_chosen()
    results = {}
    for setup in SETUPS:
        results[str(setup)] = search(setup)
        Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
