"""A batch-1 step of each dense family, with seeded weights, against the bandwidth limit.

python benchmarks/families.py [FAMILY ...]

For experts, use `graphfence bench random:30b-a3b` and `random:gpt-oss-20b`.
"""

import statistics
import sys
import time

import torch

from graphfence.bench.bandwidth import read_bandwidth
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.seeded.weights import SeededWeights
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.scheduling.request import Request
from graphfence.inference.workers.local import Local

FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
LLAMA = (32, 4096, 14_336, 32, 8, 128_256)
# Mistral 7B, Qwen2.5 7B, Qwen3 8B, Granite 3 8B, Ministral 8B and OLMo 2 7B. Gemma 3, Phi,
# SmolLM3 and Granite 4 with attention alone have no model of this size, and take Llama's shape.
SHAPES = {
    "mistral": (32, 4096, 14_336, 32, 8, 32_000),
    "qwen2": (28, 3584, 18_944, 28, 4, 152_064),
    "qwen3": (36, 4096, 12_288, 32, 8, 151_936),
    "granite": (40, 4096, 12_800, 32, 8, 49_155),
    "ministral": (36, 4096, 12_288, 32, 8, 131_072),
    "olmo2": (32, 4096, 11_008, 32, 32, 100_352),
    "olmo3": (32, 4096, 11_008, 32, 32, 100_278),
    "gemma3_text": (32, 4096, 14_336, 16, 8, 128_256),
    **dict.fromkeys(("phi3", "smollm3", "granitemoehybrid"), LLAMA),
}
OTHER_FIELDS = {
    "granitemoehybrid": {
        "layer_types": ["attention"] * LLAMA[0],
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": LLAMA[2],
    }
}


def step_seconds(engine: Engine) -> float:
    generation = Generation(Request((1,) * 128, 128), None, 0)
    engine.submit(generation)
    engine.run_until(lambda: bool(generation.token_ids))
    began = time.perf_counter()
    engine.run_until(lambda: generation.done)
    return (time.perf_counter() - began) / 127


def main(family: str) -> None:
    sizes = dict(zip(FIELDS, SHAPES[family], strict=True))
    _, spec = read_config({"model_type": family, **sizes, **OTHER_FIELDS.get(family, {})})
    options, shard = resolve_options("graph", "cuda", "bfloat16"), spec.shards(1)[0]
    local = Local.load(Weights(spec, SeededWeights()), options, 1)
    read = 2 * spec.weights_per_step(shard) + spec.cache_bytes(shard, torch.bfloat16, 192)
    limit = read / read_bandwidth(local.place.device)
    engine = Engine(local, options)
    step = statistics.median(step_seconds(engine) for _ in range(3))
    print(f"{family}: {step * 1e3:.3f} ms a step, {limit / step:.0%} of the limit")


if __name__ == "__main__":
    for family in sys.argv[1:] or SHAPES:
        main(family)
        torch.cuda.empty_cache()
