"""What `graphfence check --model` runs on each rank: MODEL MODE DEVICE DTYPE COLLECTIVES."""

import logging
import sys

from graphfence.inference.engine.llm import LLM

# After the first, a step of each kind is replayed while the one before it is still in flight.
_NEW_TOKENS = 4


def main(model: str, mode: str, device: str, dtype: str, collectives: str) -> None:
    prompts = [[1, 2, 3], [3, 2, 1, 0, 1]]
    with LLM(model, mode=mode, device=device, dtype=dtype, collectives=collectives) as llm:
        llm.generate(prompts, max_new_tokens=_NEW_TOKENS, ignore_eos=True, temperature=0)
        # A top-k cut gathers the logits, which greedy decoding never does.
        llm.generate(prompts, max_new_tokens=_NEW_TOKENS, ignore_eos=True, temperature=1, top_k=2)


if __name__ == "__main__":
    # The parent has said what there is to say about the checkpoint.
    logging.getLogger("graphfence.inference.checkpoints").setLevel(logging.ERROR)
    main(*sys.argv[1:])
