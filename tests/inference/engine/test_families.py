"""The families with other norms, fused tensors or experts give transformers' answer."""

import pytest
from checkpoints import (
    MORE_FAMILIES,
    greedy_of,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
)
from on_rank import serve
from rank_pool import on_ranks

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.scheduling.request import Request

PROMPTS = (prompt_of(21), prompt_of(1, seed=1), prompt_of(40, seed=2))
NEW_TOKENS = 8


def assert_equals_transformers(model, peer, rank_counts, mode="eager", prompts=PROMPTS):
    logits = [logits_of(peer, prompt) for prompt in prompts]
    tokens = [greedy_of(peer, prompt, NEW_TOKENS) for prompt in prompts]
    requests = [
        [Request(tuple(prompt), NEW_TOKENS) for prompt in prompts],
        [Request(tuple(prompt), 0, keeps_logits=True) for prompt in prompts],
    ]
    arguments = open_checkpoint(str(model)), requests, mode
    for ranks in rank_counts:
        found = on_ranks(serve, *arguments, ranks=ranks) if ranks > 1 else [serve(*arguments)]
        for our_tokens, our_logits in found:
            assert our_tokens == tokens
            for ours, theirs in zip(our_logits, logits, strict=True):
                assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_each_family_at_1_3_and_4_ranks(family, tmp_path, caplog):
    peer = write_checkpoint(tmp_path, family, shard_size="60KB")
    assert_equals_transformers(tmp_path, peer, (1, 3, 4))
    assert "no use for" not in caplog.text
