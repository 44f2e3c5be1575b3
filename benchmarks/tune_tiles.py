"""Searches tile sizes for `kernels/tuned/tiles.py` on this GPU.

    python tune_tiles.py OUT.json [MODEL,SHARDS,BATCH,CAPACITY ...]

Dependent launches overlap, so a kernel timed alone misleads. Each candidate is timed inside a
captured decode step of a few layers, one kernel at a time, starting from the current table.
"""

import itertools
import json
import math
import multiprocessing
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
import triton
from graphfence.inference.engine.state import States

from graphfence.inference.checkpoints.seeded import seeded_spec
from graphfence.inference.engine import steps
from graphfence.inference.kernels import tuned
from graphfence.inference.kernels.tuned import tiles
from graphfence.inference.models.decoder import Decoder
from graphfence.parallel.group import Group

LAYERS = 4
# model, shards, batch, cache capacity. Past 256, only attention is searched.
SETUPS = [
    *[("1b", 1, batch, 256) for batch in (1, 8, 32)],
    *[("8b", 1, batch, 256) for batch in (1, 8, 32)],
    ("8b", 8, 1, 256),
    ("1b", 1, 1, 512),
    ("8b", 1, 1, 1024),
    ("8b", 1, 1, 8192),
]
if sys.argv[2:]:
    SETUPS = [(model, *map(int, rest)) for model, *rest in (s.split(",") for s in sys.argv[2:])]
SETUPS = [(f"random:{model}", *rest) for model, *rest in SETUPS]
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
# grouped, tokens, warps, stages
ATTENTION = [
    *[(0, 256, 8, 1), (0, 256, 16, 1), (0, 128, 4, 1), (0, 128, 8, 1), (0, 64, 4, 1)],
    *[(1, 256, 8, 1), (1, 256, 4, 1), (1, 128, 4, 2), (1, 128, 8, 2), (1, 64, 4, 3), (1, 32, 2, 3)],
]
CHOSEN = {}


def follow_chosen():
    product, attention = tiles.product, tiles.attention
    tiles.product = lambda *shape: CHOSEN.get(shape[:2]) or product(*shape)
    tiles.attention = lambda *shape: CHOSEN.get("attention") or attention(*shape)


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


def candidates(decoder, batch, capacity):
    splits = (1, 2, 4) if capacity <= 512 else (capacity // 512, capacity // 256, capacity // 128)
    attention = [
        {"GROUPED": grouped, "TOKENS": tokens, "SPLITS": count, "num_warps": w, "num_stages": s}
        for (grouped, tokens, w, s), count in itertools.product(ATTENTION, splits)
        if tokens * count <= capacity and (batch == 1 or count == 1)
    ]
    layer = decoder.layers[0]
    linears = (layer.qkv, layer.out, layer.gate_up, layer.down, decoder.embedding)
    shapes = [tuple(linear.weight.shape) for linear in linears] if capacity == 256 else []
    return {"attention": attention, **{s: product_candidates(s[1], batch) for s in shapes}}


def build(model, shards, batch, capacity):
    spec = replace(seeded_spec(model), windows=(0,) * LAYERS, tied=True)
    decoder = Decoder(spec, Group(0, shards), tuned, torch.device("cuda", 0), torch.bfloat16)
    for parameter in decoder.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5)
    state = States(decoder, lambda: None).get(batch, capacity)
    for tensor in (*state.cache.keys, *state.cache.values):
        tensor.normal_()
    state.positions.fill_(capacity - 64)
    CHOSEN.clear()
    return lambda: steps.decode(decoder, state), candidates(decoder, batch, capacity)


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
        step, found = build(*setup)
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
    step, found = build(*setup)
    before, ranked = microseconds(step, 21), {}
    for keep, replays in ((None, 7), (6, 21)):
        for kernel, choices in found.items():
            timed = []
            for tile in choices[:keep]:
                CHOSEN[kernel] = tile
                timed.append((round(microseconds(step, replays), 1), tile))
            timed.sort(key=lambda pair: pair[0])
            found[kernel] = [tile for _, tile in timed]
            CHOSEN[kernel] = found[kernel][0]
            ranked.setdefault(str(kernel), []).append(timed)
    print(
        setup, f"{before:.1f} -> {microseconds(step, 21):.1f} us for {LAYERS} layers and the head"
    )
    for kernel, tile in CHOSEN.items():
        print("  ", kernel, tile)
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
