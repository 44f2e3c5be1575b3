"""How far a trainer's own log-probabilities are from those with which the engine drew the tokens.

python benchmarks/trainer_logprobs.py HuggingFaceTB/SmolLM2-135M-Instruct

The engine samples in bfloat16 at temperature 1. The trainer is transformers, which runs each prompt
with its answer in one forward pass, and takes the softmax in float32.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from graphfence import LLM

TOPICS = ("rivers", "bread", "the moon", "owls", "trains", "snow", "chess", "tea")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def trainer_logprobs(model: str, dtype: torch.dtype, outputs: list) -> torch.Tensor:
    trainer, rows = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE), []
    for output in outputs:
        tokens = torch.tensor([output.prompt_ids + output.token_ids], device=DEVICE)
        count = len(output.token_ids)
        logits = trainer(tokens, logits_to_keep=count + 1).logits[0, :-1].float()
        rows.append(logits.log_softmax(1).gather(1, tokens[0, -count:, None])[:, 0])
    return torch.stack(rows).cpu()


def compare(what: str, first: torch.Tensor, second: torch.Tensor) -> None:
    gap = first - second
    sizes = gap.abs()
    print(
        f"{what}: a token's mean {sizes.mean():.4f}, 99th percentile {sizes.quantile(0.99):.3f}, "
        f"most {sizes.max():.3f}; a whole answer's mean {gap.sum(1).abs().mean():.2f}"
    )


def main(model: str) -> None:
    prompts = [f"Tell me about {topic}." for topic in TOPICS] * 2
    settings = {"temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True, "seed": 0}
    with LLM(model, dtype="bfloat16") as llm:
        outputs = llm.generate(prompts, chat=True, max_new_tokens=64, logprobs=0, **settings)
    ours = torch.tensor([output.logprobs for output in outputs])
    half = trainer_logprobs(model, torch.bfloat16, outputs)
    full = trainer_logprobs(model, torch.float32, outputs)
    print(f"{len(ours)} answers of {ours.shape[1]} tokens on {DEVICE}, in nats")
    compare("graphfence against a bfloat16 trainer", ours, half)
    compare("graphfence against a float32 trainer", ours, full)
    compare("a bfloat16 trainer against a float32 trainer", half, full)


if __name__ == "__main__":
    main(sys.argv[1])
