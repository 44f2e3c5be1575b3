"""One long prompt to its first token, beside a bare forward pass of transformers with SDPA.

python benchmarks/prefill.py random:8b 2048
"""

import statistics
import sys
import timeit
from collections.abc import Callable

import torch

from graphfence import LLM
from graphfence.bench.hugging_face import transformers_model
from graphfence.inference.checkpoints.checkpoint import open_checkpoint


def milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=9)[2:])


@torch.no_grad()
def main(model: str, length: int) -> None:
    checkpoint = open_checkpoint(model)
    tokens = torch.randint(checkpoint.spec.vocabulary, (1, length))
    with LLM(model, dtype="bfloat16") as llm:
        prompt = tokens[0].tolist()
        llm.generate(prompt, max_new_tokens=1)
        print(f"graphfence: {milliseconds(lambda: llm.generate(prompt, max_new_tokens=1)):.1f} ms")
    torch.cuda.empty_cache()
    peer = transformers_model(checkpoint, "cuda", torch.bfloat16)
    peer.set_attn_implementation("sdpa")

    def first_token() -> int:
        return peer(tokens.cuda(), logits_to_keep=1).logits.argmax().item()

    print(f"transformers: {milliseconds(first_token):.1f} ms")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
