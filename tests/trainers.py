"""What the tests of `update_weights` and `sleep` share. Pooled ranks import it too."""

import pytest
import torch

from graphfence import LLM

# Longer than two pages, so that it leaves a prefix in the cache, and a snapshot of any state.
PROMPT = [(7 * n * n + 3) % 131 for n in range(53)]


def mostly_slow(cases, quick):
    """The parameters of a test, of which only the `quick` ones run in `make test`."""
    assert set(quick) <= set(cases)
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in cases]


def train(model, seed):
    """Changes every float tensor of transformers' model, to values that bfloat16 does not hold."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in {each.data_ptr(): each for each in model.state_dict().values()}.values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
    return model


def answers(llm):
    """Logits, which never use the prefix cache, and a sampled answer, which does."""
    settings = {"temperature": 1, "seed": 0, "logprobs": 0, "ignore_eos": True}
    output = llm.generate(PROMPT, max_new_tokens=4, **settings)
    return llm.logits(PROMPT).tolist(), output.token_ids, output.logprobs


def fresh_answers(model, folder, **options):
    """Those of a new `LLM` on what transformers saves."""
    model.save_pretrained(folder)
    with LLM(folder, 1, **{"device": "cpu", **options}) as llm:
        return answers(llm)
