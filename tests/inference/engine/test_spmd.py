"""Every rank runs the same script, as under torchrun."""

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks

from graphfence import LLM, InputError


def unseeded_draws():
    with LLM("random:micro", device="cpu") as llm:
        tokens = llm.generate("a", max_new_tokens=8, temperature=2).token_ids
    total = torch.ones(1)
    dist.all_reduce(total)
    return tokens, total.item()


def test_ranks_agree_with_no_seed_and_the_caller_s_group_lives_on():
    first, second = on_ranks(unseeded_draws)
    assert first == second and first[1] == 2


def different_prompts():
    with LLM("random:micro", device="cpu") as llm:
        with pytest.raises(InputError, match="different prompts"):
            llm.generate([dist.get_rank()])
        return llm.generate("a", max_new_tokens=4)


def test_ranks_that_are_asked_different_things_all_refuse():
    with LLM("random:micro", device="cpu") as llm:
        assert on_ranks(different_prompts) == [llm.generate("a", max_new_tokens=4)] * 2
