"""One long prompt to its first token, beside a bare forward pass of transformers with SDPA.

python benchmarks/prefill.py random:8b 2048

Every call has a new prompt, so none is served from our prefix cache. Both sides get the same ones.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from graphfence import LLM
from graphfence.bench.hugging_face import transformers_model
from graphfence.inference.checkpoints.checkpoint import open_checkpoint

WARM_UPS, REPEATS = 2, 7


def milliseconds(first_token: Callable[[list[int]], object], prompts: list[list[int]]) -> float:
    seconds = []
    for prompt in prompts:
        began = time.perf_counter()
        first_token(prompt)
        seconds.append(time.perf_counter() - began)
    return 1e3 * statistics.median(seconds[WARM_UPS:])


@torch.no_grad()
def main(model: str, length: int) -> None:
    checkpoint = open_checkpoint(model)
    prompts = torch.randint(checkpoint.spec.vocabulary, (WARM_UPS + REPEATS, length)).tolist()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with LLM(model, dtype="bfloat16") as llm:
        ours = milliseconds(lambda prompt: llm.generate(prompt, max_new_tokens=1), prompts)
    print(f"graphfence: {ours:.1f} ms")
    torch.cuda.empty_cache()
    peer = transformers_model(checkpoint, device, torch.bfloat16)
    peer.set_attn_implementation("sdpa")

    def first_token(prompt: list[int]) -> int:
        return peer(torch.tensor([prompt], device=device), logits_to_keep=1).logits.argmax().item()

    print(f"transformers: {milliseconds(first_token, prompts):.1f} ms")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
