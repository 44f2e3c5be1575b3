"""The time from loaded weights to the first token, and the GPU memory beyond weights and cache.

Run it twice on one fresh Triton cache: the first run is cold, and the second warm.

    export TRITON_CACHE_DIR=$(mktemp -d)
    python benchmarks/first_token.py random:8b
    python benchmarks/first_token.py random:8b 32000
"""

import sys
import time

import torch

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint


def main(model: str, long_prompt: int = 0) -> None:
    spec = open_checkpoint(model).spec
    shard = spec.shards(1)[0]
    with LLM(model) as llm:
        torch.cuda.synchronize()
        began = time.perf_counter()
        # Two tokens, so that the decode step is compiled and captured as well.
        llm.generate([1] * 128, max_new_tokens=2)
        print(f"the first two tokens: {time.perf_counter() - began:.2f} s")
        # Each prompt repeats another token, so that none shares a cached prefix.
        for token, tokens in enumerate(filter(None, (128, long_prompt)), start=2):
            llm.generate([token] * tokens, max_new_tokens=128, ignore_eos=True)
            held = 2 * spec.weights_held(shard)
            held += spec.cache_bytes(shard, torch.bfloat16, tokens + 128)
            print(
                f"a prompt of {tokens} tokens: "
                f"the allocator's peak is {(torch.cuda.max_memory_reserved() - held) / 1e9:.2f} GB "
                f"over {held / 1e9:.2f} GB of weights and live cache"
            )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
