"""What `graphfence check --model` runs on each rank: MODEL MODE DEVICE DTYPE COLLECTIVES."""

import logging
import sys

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.llm import LLM
from graphfence.inference.engine.settings import Settings

# After the first, a step of each kind is replayed while the one before it is still in flight.
_NEW_TOKENS = 4


def main(model: str, mode: str, device: str, dtype: str, collectives: str) -> None:
    # The second begins like the first, and takes its page.
    prompts = [[1, 2, 3] * 7, [1, 2, 3] * 6 + [0]]
    settings: Settings = {"max_new_tokens": _NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    # The tokens do not matter here, so no field of the generation config should get in the way.
    unset = dict.fromkeys(open_checkpoint(model).generation)
    with LLM(
        model,
        mode=mode,
        device=device,
        dtype=dtype,
        collectives=collectives,
        generation_config=unset,
    ) as llm:
        llm.generate(prompts, **settings)
        # A cut gathers the logits, and log-probabilities gather each rank's best.
        settings |= {"temperature": 1, "top_k": 2, "repetition_penalty": 2, "logprobs": 1}
        llm.generate(prompts, **settings)


if __name__ == "__main__":
    # The parent has said what there is to say about the checkpoint.
    logging.getLogger("graphfence.inference.checkpoints").setLevel(logging.ERROR)
    main(*sys.argv[1:])
