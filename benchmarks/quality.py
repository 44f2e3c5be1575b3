"""What quantized weights, activations and caches cost in quality, against transformers in float32.

    python benchmarks/quality.py HuggingFaceTB/SmolLM2-360M-Instruct TEXT_FILE [WINDOWS]

The windows have 256 tokens each, and are spread evenly over the text. The dtype is float32, so only
the quantization differs.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence import LLM
from graphfence.inference.checkpoints.quantized.config import REPACKINGS

TOKENS = 256
CHOICES = [
    *({"weights": weights} for weights in REPACKINGS),
    {"kv_cache_dtype": "fp8"},
    {"weights": "fp8", "activations": "fp8"},
    {"weights": "fp8", "activations": "fp8", "kv_cache_dtype": "fp8"},
]


@torch.no_grad()
def main(model: str, file: str, count: int = 8) -> None:
    words = " ".join(Path(file).read_text(encoding="utf-8-sig").split())
    tokens = AutoTokenizer.from_pretrained(model).encode(words, verbose=False)
    starts = ((index + 1) * (len(tokens) - TOKENS) // (count + 1) for index in range(count))
    windows = torch.tensor([tokens[start : start + TOKENS] for start in starts])
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = torch.stack([peer(window[None]).logits[0].log_softmax(-1) for window in windows])
    del peer

    def report(name: str, found: torch.Tensor) -> None:
        divergence = (expected.exp() * (expected - found)).sum(-1).mean()
        agreement = (found.argmax(-1) == expected.argmax(-1)).float().mean()
        perplexity = (-found[:, :-1].gather(2, windows[:, 1:, None]).mean()).exp()
        print(f"{divergence:10.5f}{agreement:8.1%}{perplexity:12.2f}  {name}", flush=True)

    print(f"{windows.numel()} tokens\n{'KL, nats':>10}{'top-1':>8}{'perplexity':>12}")
    report("float32", expected)
    for options in CHOICES:
        with LLM(model, **options, dtype="float32") as llm:
            logits = torch.stack([llm.logits(window.tolist()).cpu() for window in windows])
        report(str(options), logits.log_softmax(-1))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
