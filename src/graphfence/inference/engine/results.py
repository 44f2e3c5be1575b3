"""What a request gave, and how fast."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphfence.inference.checkpoints.tokenizer import Tokenizer
from graphfence.inference.engine.loop import Step
from graphfence.inference.engine.request import Request
from graphfence.inference.models.spec import Spec


@dataclass(frozen=True, slots=True)
class Output:
    """`token_ids` are the new tokens, with the end token if one came. No tokenizer, no `text`."""

    prompt_ids: list[int]
    token_ids: list[int]
    text: str | None


def outputs(request: Request, steps: Sequence[Step], tokenizer: Tokenizer | None) -> list[Output]:
    results = []
    for row, prompt in enumerate(request.prompts):
        tokens = [token for step in steps if (token := step.tokens[row]) is not None]
        text = None if tokenizer is None else tokenizer.decode(tokens)
        results.append(Output(list(prompt), tokens, text))
    return results


def timings(
    request: Request, steps: Sequence[Step], spec: Spec, ranks: int, itemsize: int
) -> dict[str, float | None]:
    """The rates are decoding's, over all sequences and ranks. The first token is prefill's."""
    last, decoded = steps[-1], steps[1:]
    tokens = sum(token is not None for step in decoded for token in step.tokens)
    elements = sum(
        spec.weights_per_step(shard)
        + sum(
            spec.cache_per_step(shard, len(prompt) + len(steps) // 2) for prompt in request.prompts
        )
        for shard in spec.shards(ranks)
    )
    gigabytes = elements * itemsize * len(decoded) / 1e9
    return {
        "compile_seconds": last.compile_seconds,
        "prefill_seconds": last.prefill_seconds,
        "decode_seconds": last.decode_seconds,
        "tokens_per_second": tokens / last.decode_seconds if decoded else None,
        "gigabytes_per_second": gigabytes / last.decode_seconds if decoded else None,
    }
