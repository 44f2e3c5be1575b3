"""A batch-1 step at the shapes of each family, with seeded weights, against the bandwidth limit.

python benchmarks/families.py [FAMILY ...]
"""

import statistics
import sys

import torch
from graphfence.inference.engine.request import Request

from graphfence.bench.bandwidth import read_bandwidth
from graphfence.inference.checkpoints.checkpoint import Weights
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.seeded import SeededWeights
from graphfence.inference.engine import loop
from graphfence.inference.runtime.build import load_decoder, make_runner
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.runtime.runner import Runner

FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
# Mistral 7B, Qwen2.5 7B, Qwen3 8B and Granite 3 8B
SHAPES = {
    "mistral": (32, 4096, 14_336, 32, 8, 32_000),
    "qwen2": (28, 3584, 18_944, 28, 4, 152_064),
    "qwen3": (36, 4096, 12_288, 32, 8, 151_936),
    "granite": (40, 4096, 12_800, 32, 8, 49_155),
}
REQUEST = Request(((1,) * 128,), (128,))


def step_seconds(runner: Runner) -> float:
    *_, last = loop.generate(runner, REQUEST)
    return last.decode_seconds / 127


def main(family: str) -> None:
    _, spec = read_config({"model_type": family, **dict(zip(FIELDS, SHAPES[family], strict=True))})
    options, shard = resolve_options("graph", "cuda", "bfloat16"), spec.shards(1)[0]
    place = alone(options)
    elements = spec.weights_per_step(shard) + spec.cache_per_step(shard, 192)
    limit = 2 * elements / read_bandwidth(place.device)
    runner = make_runner(load_decoder(Weights(spec, SeededWeights()), options, place), options.mode)
    step = statistics.median(step_seconds(runner) for _ in range(3))
    print(f"{family}: {step * 1e3:.3f} ms a step, {limit / step:.0%} of the limit")


if __name__ == "__main__":
    for family in sys.argv[1:] or SHAPES:
        main(family)
        torch.cuda.empty_cache()
