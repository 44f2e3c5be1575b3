"""Searches tile sizes for `kernels/tuned/exact_tiles.py` on this GPU.

    python benchmarks/tune_exact.py MODEL TOKENS [TOKENS ...]

A candidate is timed in a captured run over several layers' matrices, which do not fit into L2. It
is also checked to give the bits of the first.
"""

import itertools
import multiprocessing
import os
import sys

import torch
import triton
from triton.testing import do_bench_cudagraph

from graphfence.inference.checkpoints.seeded import seeded_spec
from graphfence.inference.kernels.tuned import exact_tiles
from graphfence.inference.kernels.tuned.exact_products import (
    fixed_product,
    ordered_gate,
    ordered_product,
)
from graphfence.inference.runtime.exact import exact_spec

LAYERS = 4
# rows, columns, warps, stages
FEW = [
    *[(16, 128, 1, 10), (16, 256, 1, 6), (16, 256, 2, 8), (16, 512, 2, 4), (32, 128, 2, 8)],
    *[(32, 256, 2, 5), (32, 256, 4, 6), (64, 128, 4, 4), (64, 128, 4, 6), (128, 128, 8, 3)],
]
# rows, vectors, warps, stages
MANY = [
    *[(64, 64, 4, 5), (64, 128, 4, 4), (128, 64, 4, 4), (128, 64, 8, 4), (128, 128, 8, 4)],
    *[(128, 256, 8, 3), (256, 128, 8, 3)],
]


def candidates(tokens):
    if tokens > 64:
        sizes = [(r, c, v, 0, w, s) for r, v, w, s in MANY for c in (64, 128)]
    else:
        vectors = max(8, triton.next_power_of_2(tokens))
        sizes = [(r, c, vectors, ahead, w, s) for r, c, w, s in FEW for ahead in (0, 2048)]
    return [dict(zip(exact_tiles.NAMES, each, strict=True)) for each in sizes]


def products(tokens, layers):
    """For each of a layer's products: its name, its chunk, and a function that runs it."""
    spec = exact_spec(seeded_spec(sys.argv[1]), True)
    shapes = {
        "qkv": ((spec.heads + 2 * spec.kv_heads) * spec.head_width, spec.width, 0),
        "out": (spec.width, spec.heads * spec.head_width, spec.head_width),
        "gate_up": (2 * spec.mlp, spec.width, 0),
        "down": (spec.width, spec.mlp, spec.mlp_chunk),
    }
    like = {"device": "cuda", "dtype": torch.bfloat16}
    for name, (rows, columns, chunk) in shapes.items():
        x, out = torch.randn(tokens, columns, **like), torch.empty(tokens, rows, device="cuda")
        weights = torch.randn(layers, rows, columns, **like).mul_(columns**-0.5)

        def run(name=name, x=x, out=out, weights=weights, chunk=chunk):
            for weight in weights:
                if chunk:
                    fixed_product(x, [weight], "", None, None, chunk, 1.0, out)
                elif name == "qkv":
                    out = ordered_product(x, [weight], "", None, 1.0)
                else:
                    out = ordered_gate(x, [weight], "", None, "silu", 0.0, 0.0)
            return out

        yield name, chunk, run


def trials(layers):
    for tokens in map(int, sys.argv[2:]):
        for name, chunk, run in products(tokens, layers):
            tiles = [tile for tile in candidates(tokens) if tile["COLUMNS"] <= (chunk or 512)]
            yield f"{name} at {tokens}", run, tiles


def result_with(tile, run):
    exact_tiles.product = lambda *_: tile
    try:
        return run().clone()
    except triton.OutOfResources:
        return None


def compile_share(worker, workers):
    everything = ((tile, run) for _, run, tiles in trials(1) for tile in tiles)
    for tile, run in itertools.islice(everything, worker, None, workers):
        result_with(tile, run)


def main():
    workers, table = os.cpu_count(), exact_tiles.product
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pool.starmap(compile_share, [(worker, workers) for worker in range(workers)], chunksize=1)
    for title, run, tiles in trials(LAYERS):
        exact_tiles.product = table
        expected, timed = run().clone(), []
        print(f"{title}: now {do_bench_cudagraph(run, rep=5) * 1e3 / LAYERS:.1f} us")
        for tile in tiles:
            if (found := result_with(tile, run)) is not None:
                assert torch.equal(found, expected), tile
                timed.append((do_bench_cudagraph(run, rep=5) * 1e3 / LAYERS, *tile.values()))
        for microseconds, *sizes in sorted(timed)[:3]:
            print(f"  {microseconds:.1f} us {tuple(sizes)}")


if __name__ == "__main__":
    main()
